"""Settings that change with the step count. They are Tensor formulas, so they compile once."""

import math
from collections.abc import Hashable, Sequence
from numbers import Real
from typing import ClassVar

from singa_lite import autograd, dtypes
from singa_lite.autograd import Tensor
from singa_lite.core.context import context
from singa_lite.errors import ArgumentError

__all__ = [
    "Constant", "CosineDecay", "DecayScheduler", "ExponentialDecay", "LinearDecay", "StepDecay",
    "Warmup",
]  # fmt: skip


class DecayScheduler:
    """A function of the number of updates so far. A subclass writes `call` in Tensor operators.

    If that reads nothing but the step and the schedule's own attributes,
    `class Name(DecayScheduler, pure=True)` lets graph mode skip its Python.
    """

    _is_pure: ClassVar[bool] = False

    def __init_subclass__(cls, pure: bool = False) -> None:
        cls._is_pure = pure

    def __init__(self, init_value: float) -> None:
        self.init_value = init_value

    def call(self, step: Tensor) -> Tensor | float:
        """The value at `step`, a 0-d float64 Tensor that starts at 0."""
        raise NotImplementedError(f"{type(self).__name__} defines no call.")

    def __call__(self, step: Tensor | int) -> Tensor:
        if not self._is_pure:
            context.interpreter.enter_users_code()
        return Tensor(self.call(Tensor(step, dtypes.float64)), dtypes.float64)

    def cache_key(self) -> Hashable | None:
        """All that its values depend on besides the step, or None if that is not known."""
        if not self._is_pure:
            return None
        key: list[Hashable] = [type(self)]
        for setting in vars(self).values():
            if type(setting) in (int, float, bool) or isinstance(setting, Real):
                key.append(setting)
            elif isinstance(setting, list | tuple | range):
                key.append(tuple(setting))
            elif isinstance(setting, DecayScheduler) and (inner := setting.cache_key()):
                key.append(inner)
            else:
                return None
        return tuple(key)

    def __repr__(self) -> str:
        settings = [f"{name}={x!r}" for name, x in vars(self).items() if not name.startswith("_")]
        return f"{type(self).__name__}({', '.join(settings)})"


class Constant(DecayScheduler, pure=True):
    """`init_value` at every step."""

    def call(self, step: Tensor) -> float:
        return self.init_value


class ExponentialDecay(DecayScheduler, pure=True):
    """init_value * decay_rate ** (step / decay_steps). With `staircase` the power rounds down."""

    def __init__(
        self, init_value: float, decay_steps: int, decay_rate: float, staircase: bool = False
    ) -> None:
        super().__init__(init_value)
        self.decay_steps = _duration(decay_steps)
        self.decay_rate, self.staircase = decay_rate, staircase

    def call(self, step: Tensor) -> Tensor:
        power = step / self.decay_steps
        return self.init_value * self.decay_rate ** (
            autograd.floor(power) if self.staircase else power
        )


class StepDecay(DecayScheduler, pure=True):
    """Multiplies by `decay_rate` every `decay_steps` steps or, given a list, at each of those."""

    def __init__(
        self, init_value: float, decay_steps: int | Sequence[int], decay_rate: float = 0.1
    ) -> None:
        super().__init__(init_value)
        self.decay_steps = (
            decay_steps if isinstance(decay_steps, Sequence) else _duration(decay_steps)
        )
        self.decay_rate = decay_rate

    def call(self, step: Tensor) -> Tensor:
        if isinstance(self.decay_steps, Sequence):
            drops = (step >= list(self.decay_steps)).astype(step.dtype).sum()
        else:
            drops = autograd.floor(step / self.decay_steps)
        return self.init_value * self.decay_rate**drops


class LinearDecay(DecayScheduler, pure=True):
    """A straight line from `init_value` to `final_value` at `decay_steps`, where it stays."""

    def __init__(self, init_value: float, decay_steps: int, final_value: float = 0.0) -> None:
        super().__init__(init_value)
        self.decay_steps, self.final_value = _duration(decay_steps), final_value

    def remaining(self, progress: Tensor) -> Tensor:
        return 1 - progress

    def call(self, step: Tensor) -> Tensor:
        remaining = self.remaining(autograd.minimum(step / self.decay_steps, 1))
        return self.final_value + (self.init_value - self.final_value) * remaining


class CosineDecay(LinearDecay, pure=True):
    """Half a cosine wave from `init_value` to `final_value` at `decay_steps`, where it stays."""

    def remaining(self, progress: Tensor) -> Tensor:
        return (1 + autograd.cos(math.pi * progress)) / 2


class Warmup(DecayScheduler, pure=True):
    """Climbs in `warmup_steps` equal steps to the start of `schedule`, and then follows it."""

    def __init__(self, schedule: float | DecayScheduler, warmup_steps: int) -> None:
        self.schedule = schedule if isinstance(schedule, DecayScheduler) else Constant(schedule)
        self.warmup_steps = _duration(warmup_steps)

    def call(self, step: Tensor) -> Tensor:
        climbed = autograd.minimum((step + 1) / self.warmup_steps, 1)
        return climbed * self.schedule(autograd.maximum(step - self.warmup_steps, 0))


def _duration(steps: int) -> int:
    if not steps > 0:
        raise ArgumentError(f"A schedule needs a positive number of steps, but got {steps}.")
    return steps
