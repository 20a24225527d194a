"""What all optimizers share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from singa_lite import autograd, dtypes, tensor
from singa_lite.autograd import Parameter, Tensor, as_tensor, no_grad
from singa_lite.errors import ArgumentError, GradientError, ShapeError, StateError
from singa_lite.graph.trace import untraced, watch

__all__ = ["Optimizer"]

Rate = float | Callable[[Tensor], Any]
Params = Iterable[Tensor] | Mapping[str, Tensor]


class Slots:
    """One parameter's optimizer state. A slot comes into being, as zeros, when first asked for."""

    __slots__ = ("tensors",)

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def get(self, name: str, like: Tensor) -> Tensor:
        if name not in self.tensors:
            with untraced():
                self.tensors[name] = tensor.zeros_like(like)
        return self.tensors[name]


class SlotsByParameter:
    """Opaque to graph mode's guards, which would take a new slot for a changed setting."""

    __slots__ = ("slots",)

    def __init__(self) -> None:
        self.slots: dict[Tensor, Slots] = {}

    def __getitem__(self, parameter: Tensor) -> Slots:
        return self.slots.setdefault(parameter, Slots())


class Optimizer:
    """Updates `params`, or else every trainable Parameter that a loss reaches.

    `lr` is a number, or a function of the step count as a 0-d Tensor. A subclass writes `updated`.
    """

    def __init__(self, lr: Rate, params: Params | None = None) -> None:
        listed = params.values() if isinstance(params, Mapping) else params
        self.params = None if listed is None else tuple(dict.fromkeys(listed))
        if self.params is not None and not self.params:
            raise ArgumentError("The optimizer was given no parameters to train.")
        self.state = SlotsByParameter()
        self._applied_by_hand = False
        with untraced():
            self.step_counter = tensor.zeros((), dtypes.int64)
            self._rate = tensor.zeros((), dtypes.float64)
        self.lr = lr

    @property
    def lr(self) -> Any:
        """The rate of the next step. Assigning a number recompiles nothing."""
        return self.lr_value.item()

    @lr.setter
    def lr(self, lr: Rate) -> None:
        self._schedule = lr if callable(lr) else None
        if not callable(lr):
            if not isinstance(lr, Tensor) and not lr >= 0:
                raise ArgumentError(f"The learning rate cannot be negative, but got {lr}.")
            self._rate.assign(lr)

    @property
    def lr_value(self) -> Tensor:
        if self._schedule is None:
            return self._rate
        return as_tensor(self._schedule(self.step_counter.astype(dtypes.float64)), dtypes.float64)

    def updated(self, value: Tensor, gradient: Tensor, lr: Tensor, slots: Slots) -> Tensor:
        """The parameter's next value. The rule updates its own `slots` in place."""
        raise NotImplementedError

    def __call__(self, loss: Tensor) -> None:
        """One step: backward from `loss`, then the update."""
        watch(self)
        trainable = None if self.params is None else [p for p in self.params if p.requires_grad]
        reached = autograd.accumulate_gradients(loss, inputs=trainable)
        parameters = trainable or [leaf for leaf in reached if isinstance(leaf, Parameter)]
        if not set(reached).intersection(parameters):
            raise GradientError(
                "The loss reaches none of the optimizer's parameters, so nothing would train. "
                "They may be frozen or detached, or plain Tensors that `params=` should list."
            )
        self._update(parameters)

    def step(self) -> None:
        """After a `backward()` of your own: apply each parameter's `.grad`, and clear it."""
        watch(self)
        if self._applied_by_hand:
            self._update([])
        elif self.params is None:
            raise StateError(
                "step() needs to know the parameters. Create the optimizer with "
                "params=net.get_params(), or call optimizer(loss) in place of backward and step."
            )
        elif all(parameter.grad is None for parameter in self.params):
            raise GradientError("No parameter has a gradient. Call loss.backward() first.")
        else:
            self._update(self.params)

    def zero_grad(self) -> None:
        for parameter in self.params or ():
            parameter.grad = None

    def apply(self, param_name: str | None, param_value: Tensor, param_grad: Tensor) -> None:
        """Update one tensor. The `step()` that follows only advances the count."""
        watch(self)
        if param_grad.shape != param_value.shape:
            raise ShapeError(
                f"{param_name} is {param_value.shape}, but its gradient is {param_grad.shape}."
            )
        self._apply(param_value, param_grad, self.lr_value)
        self._applied_by_hand = True

    def _update(self, parameters: Iterable[Tensor]) -> None:
        lr = self.lr_value
        for parameter in parameters:
            if parameter.grad is not None and parameter.requires_grad:
                self._apply(parameter, parameter.grad, lr)
            parameter.grad = None
        self.step_counter += 1
        self._applied_by_hand = False

    def _apply(self, parameter: Tensor, gradient: Tensor, lr: Tensor) -> None:
        slots, wide = self.state[parameter], dtypes.promote(parameter.dtype, dtypes.float32)
        with no_grad():
            value, master = parameter.astype(wide), None
            if wide != parameter.dtype:
                # Small steps would round away in half precision, so they add up in float32. The
                # master copy gives way wherever someone has set the parameter since.
                master = slots.get("master", value)
                value = autograd.where(master.astype(parameter.dtype) == parameter, master, value)
            value = self.updated(value, gradient.astype(wide), lr.astype(wide), slots)
            parameter.assign(value)
            if master is not None:
                master.assign(value)
