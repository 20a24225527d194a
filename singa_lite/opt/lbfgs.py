"""L-BFGS (Nocedal, 1980), for smooth losses over a whole, small data set.

It sees all the parameters as one float64 vector. Its control flow depends on values throughout, so
it runs in NumPy; the closure, where the time goes, may be compiled.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from singa_lite.autograd import Tensor, enable_grad, no_grad
from singa_lite.backend import NumpyArray
from singa_lite.core.context import steps_are_skipped
from singa_lite.core.transaction import transaction
from singa_lite.errors import ArgumentError, GradientError, NonFiniteError, StateError
from singa_lite.opt.base import Optimizer, take_gradients
from singa_lite.opt.groups import Params, Rate
from singa_lite.opt.snapshots import States
from singa_lite.opt.state import Slots

__all__ = ["LBFGS"]

Closure = Callable[[], Tensor]

_LEAST_CURVATURE = 1e-10
"""A move along which the gradient grew less than this says nothing sure about the Hessian."""
_NEEDS_CLOSURE = "LBFGS evaluates the loss many times in a step. Call optimizer.step(closure)."


class Point(NamedTuple):
    """One evaluation of the closure."""

    x: NumpyArray
    value: float
    gradient: NumpyArray
    loss: Tensor


class History(NamedTuple):
    """The latest moves, oldest first, and how the gradient changed over each."""

    moves: tuple[NumpyArray, ...] = ()
    changes: tuple[NumpyArray, ...] = ()
    unfinished: tuple[NumpyArray, ...] = ()
    """The last move and the gradient before it. The gradient after it is the next one seen."""

    def with_gradient(self, gradient: NumpyArray, size: int) -> "History":
        if self.unfinished:
            move, change = self.unfinished[0], gradient - self.unfinished[1]
            if move @ change > _LEAST_CURVATURE:
                return History((*self.moves, move)[-size:], (*self.changes, change)[-size:])
        return History(self.moves, self.changes)

    def direction(self, gradient: NumpyArray) -> NumpyArray:
        """Minus the gradient, times the inverse Hessian that the history suggests."""
        pairs = [(move, change, move @ change) for move, change in zip(self.moves, self.changes)]
        direction, shares = -gradient, []
        for move, change, curvature in reversed(pairs):
            shares.append(move @ direction / curvature)
            direction -= shares[-1] * change
        if pairs:
            _, change, curvature = pairs[-1]
            direction *= curvature / (change @ change)
        for move, change, curvature in pairs:
            direction += (shares.pop() - change @ direction / curvature) * move
        return direction


class Problem:
    """The closure as a function of one vector."""

    def __init__(self, closure: Closure, params: Sequence[Tensor]) -> None:
        self.closure, self.params, self.evaluations = closure, params, 0

    def move_to(self, x: NumpyArray) -> None:
        parts = np.split(x, np.cumsum([p.size for p in self.params])[:-1])
        with no_grad():
            for p, part in zip(self.params, parts):
                p.assign(part.reshape(p.shape))

    def evaluate(self) -> Point:
        self.evaluations += 1
        take_gradients(self.params)
        with enable_grad():
            loss = self.closure()
            if not isinstance(loss, Tensor):
                raise ArgumentError(f"The closure must return the loss, but gave {loss!r}.")
            if loss.requires_grad and all(p.grad is None for p in self.params):
                loss.backward()
        if not (found := take_gradients(self.params)):
            raise GradientError("The closure's loss reaches none of the optimizer's parameters.")
        gradients = [found[p].numpy() if p in found else np.zeros(p.shape) for p in self.params]
        x = _joined([p.numpy() for p in self.params])
        return Point(x, float(loss), _joined(gradients), loss.detach())

    def search_along(self, start: Point, move: NumpyArray) -> Point:
        """The lowest point found, in a search for one that meets the strong Wolfe conditions."""
        from scipy.optimize import line_search  # It takes long to import.

        tried: dict[float, Point] = {}

        def at(multiple: NumpyArray) -> Point:
            if (t := multiple.item()) not in tried:
                self.move_to(start.x + t * move)
                tried[t] = self.evaluate()
            return tried[t]

        def height(point: Point) -> float:
            return point.value if _is_finite(point) else math.inf

        with warnings.catch_warnings():  # A search that runs out of steps still has a best point.
            warnings.filterwarnings("ignore", "(The line search|Rounding errors prevent)")
            line_search(
                lambda t: height(at(t)),
                lambda t: np.array([at(t).gradient @ move]),
                np.zeros(1),
                np.ones(1),
                np.array([start.gradient @ move]),
                start.value,
            )
        best = min([*tried.values(), start], key=height)
        self.move_to(best.x)
        return best


def _joined(arrays: Sequence[NumpyArray]) -> NumpyArray:
    return np.concatenate([x.astype(np.float64).ravel() for x in arrays])


def _is_finite(point: Point) -> bool:
    return math.isfinite(point.value) and bool(np.isfinite(point.gradient).all())


class LBFGS(Optimizer):
    """`step(closure)` takes up to `max_iter` quasi-Newton steps, and gives the loss before them.

    The closure computes the loss and returns it. It may call `backward` itself. A step ends early
    after `max_eval` calls of it, or once the gradient is within `tolerance_grad`, or the loss or
    the parameters change by less than `tolerance_change`. Without a line search, `lr` scales each
    move. A step that meets a loss which is not finite raises, and changes nothing.
    """

    def __init__(
        self,
        lr: Rate = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: Literal["strong_wolfe"] | None = None,
        *,
        params: Params,
    ) -> None:
        super().__init__(lr, params=params)
        if self.groups or params is None:
            raise ArgumentError("LBFGS needs `params`, and moves them as one: it takes no groups.")
        if line_search_fn not in (None, "strong_wolfe"):
            raise ArgumentError(f"line_search_fn is 'strong_wolfe' or None, not {line_search_fn}.")
        if max_iter < 1 or history_size < 1:
            raise ArgumentError("LBFGS needs a max_iter and a history_size of at least 1.")
        self.max_iter, self.max_eval = max_iter, max_iter * 5 // 4 if max_eval is None else max_eval
        self.tolerance_grad, self.tolerance_change = tolerance_grad, tolerance_change
        self.history_size, self.line_search_fn = history_size, line_search_fn
        self._history = History()

    def updated(self, value: Tensor, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        raise StateError(_NEEDS_CLOSURE)

    def step(self, closure: Closure | None = None) -> Tensor:  # type: ignore[override]
        """Minimise what `closure()` returns. Gives the loss from before the step."""
        if closure is None:
            raise StateError(_NEEDS_CLOSURE)
        if steps_are_skipped():
            return closure()
        if not (trainable := [p for p in self.params or () if p.requires_grad]):
            raise GradientError("All of the optimizer's parameters are frozen.")
        problem = Problem(closure, trainable)
        with transaction():
            start = problem.evaluate()
            history = self._minimise(problem, start)
            self.step_counter += 1
        self._history = history
        return start.loss

    def _minimise(self, problem: Problem, point: Point) -> History:
        history, lr, last_value = self._history, self.lr, math.inf
        if any(x.shape != point.x.shape for part in history for x in part):
            history = History()  # Parameters have been frozen or added since.
        for iteration in range(1, self.max_iter + 1):
            if not _is_finite(point):
                raise NonFiniteError(
                    "LBFGS met a loss or a gradient that is not finite, so this step changed "
                    "nothing. Lower lr, or give it line_search_fn='strong_wolfe'."
                )
            is_flat = abs(point.gradient).max() <= self.tolerance_grad
            if is_flat or abs(point.value - last_value) < self.tolerance_change:
                break
            if iteration > 1 and problem.evaluations >= self.max_eval:
                break
            # With no history, nothing says how long a move should be, so the first is a short one.
            length = lr if any(history) else lr * min(1, 1 / abs(point.gradient).sum())
            history = history.with_gradient(point.gradient, self.history_size)
            direction = history.direction(point.gradient)
            if point.gradient @ direction > -self.tolerance_change:
                break
            before, move = point, length * direction
            if self.line_search_fn:
                point = problem.search_along(before, move)
                move = point.x - before.x
            else:
                problem.move_to(before.x + move)
                point = problem.evaluate() if iteration < self.max_iter else point
            history = history._replace(unfinished=(move, before.gradient))
            if abs(move).max() <= self.tolerance_change:
                break
            last_value = before.value
        return history

    def get_states(self) -> dict[str, Any]:
        history = {name: np.array(rows) for name, rows in self._history._asdict().items()}
        return super().get_states() | {name: Tensor(rows) for name, rows in history.items()}

    def set_states(self, states: States) -> None:
        super().set_states({key: x for key, x in states.items() if key not in History._fields})
        rows = [tuple(np.array(states.get(name, ()))) for name in History._fields]
        self._history = History(*rows)
