"""Learning rates, and groups of parameters with settings of their own."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from singa_lite import dtypes
from singa_lite.autograd import Tensor
from singa_lite.core.context import context
from singa_lite.core.tracer import untraced
from singa_lite.errors import ArgumentError
from singa_lite.layer import Layer
from singa_lite.layer.first_call import adopt

Rate = float | Callable[[Tensor], Any]
Tensors = Layer | Tensor | Iterable[Tensor] | Mapping[str, Tensor]
Params = Tensors | Iterable[Mapping[str, Any]]


class Rated:
    """Has a learning rate. A number lives in a Tensor, so that a new one compiles nothing."""

    _version = 0
    """Counts the changes to its attributes, each of which graph mode must record anew."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("lr", "applied_by_hand") and vars(self).get(name, self) is not value:
            vars(self)["_version"] = self._version + 1
        super().__setattr__(name, value)

    def __init__(self, lr: Rate, step_counter: Tensor) -> None:
        self.step_counter = step_counter
        with untraced():
            self._rate = Tensor(0, dtypes.float64)
            self.lr = lr
            self._first_rate = self._rate.item()

    @property
    def lr(self) -> Any:
        """The rate of the next step. Assign a number or a schedule."""
        return self.lr_value.item()

    @lr.setter
    def lr(self, lr: Any) -> None:
        if not callable(lr):
            if not isinstance(lr, Tensor | Real):
                raise ArgumentError(
                    f"The learning rate must be a number or a schedule, not a {type(lr).__name__}. "
                    "Parameters go by keyword, as params=..."
                )
            if not isinstance(lr, Tensor) and not float(lr) >= 0:
                raise ArgumentError(f"The learning rate cannot be negative, but got {lr}.")
            self._rate.assign(lr)
        self._schedule = lr if callable(lr) else None

    @property
    def lr_value(self) -> Tensor:
        """`lr` as a 0-d Tensor, which a compiled step can use."""
        if self._schedule is None:
            return self._rate
        context.interpreter.enter_users_code()
        return Tensor(self._schedule(self.step_counter.astype(dtypes.float64)), dtypes.float64)

    def saved_rate(self) -> Tensor:
        """The number that it was created with, and the one last assigned."""
        return Tensor([self._first_rate, self._rate.item()], dtypes.float64)

    def restore_rate(self, saved: Tensor) -> None:
        """A rate that training had assigned comes back, unless this run was given another."""
        if saved[0].item() == self._first_rate:
            self._rate.assign(saved[1])


class Group(Rated):
    """Parameters whose settings differ from their optimizer's. The settings are attributes."""

    def __init__(self, optimizer: Rated, params: Tensors, **settings: Any) -> None:
        super().__init__(
            settings.pop("lr") if "lr" in settings else _RateOf(optimizer), optimizer.step_counter
        )
        self.params = tuple(names_of(params))
        vars(self).update(settings)


class _RateOf:
    """The schedule of a group that has no rate of its own."""

    __slots__ = ("optimizer",)

    def __init__(self, optimizer: Rated) -> None:
        self.optimizer = optimizer

    def __call__(self, step: Tensor) -> Tensor:
        return self.optimizer.lr_value


def names_of(params: Tensors) -> dict[Tensor, str | None]:
    """Each tensor once, with its name if `params` gives one."""
    if isinstance(params, Layer):
        params = params.get_params()
    if isinstance(params, Mapping):
        pairs = [(tensor, name) for name, tensor in params.items()]
    else:
        pairs = [(tensor, None) for tensor in ([params] if isinstance(params, Tensor) else params)]
    for tensor, _ in pairs:
        if not isinstance(tensor, Tensor):
            raise ArgumentError(
                f"`params` needs Tensors, but holds a {type(tensor).__name__}. Give a layer, its "
                "get_params(), or a list of groups such as {'params': layer, 'lr': 0.1}."
            )
        adopt(tensor)  # Graph mode then knows it by identity, even where it is an argument.
    if not pairs:
        raise ArgumentError("The optimizer was given no parameters to train.")
    return dict(pairs)
