"""Learning rates, and groups of parameters with settings of their own."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Real

from singa_lite import dtypes
from singa_lite.autograd import Tensor
from singa_lite.core.context import context
from singa_lite.core.tracer import untraced
from singa_lite.errors import ArgumentError
from singa_lite.opt.listing import Listing, Tensors
from singa_lite.opt.schedules import DecayScheduler

Schedule = Callable[[Tensor], Tensor | float]
Rate = float | Tensor | Schedule
Params = Tensors | Iterable[Mapping[str, object]]


class Rated:
    """Has a learning rate. A number lives in a Tensor, so that a new one compiles nothing."""

    _version: int
    """Counts the changes to its attributes, each of which graph mode must record anew."""
    _schedules: Mapping[str, Schedule]
    """The settings that follow a schedule, by name."""

    def __setattr__(self, name: str, value: object) -> None:
        is_new = name not in ("lr", "applied_by_hand") and vars(self).get(name, self) is not value
        super().__setattr__(name, value)
        if is_new:
            self._note_change(name, value if isinstance(value, DecayScheduler) else None)

    def _note_change(self, name: str, schedule: Schedule | None) -> None:
        own = vars(self)  # A subclass may set attributes before it calls `__init__`.
        schedules = {key: x for key, x in own.get("_schedules", {}).items() if key != name}
        if schedule is not None and not name.startswith("_"):
            schedules[name] = schedule
        own.update(_version=own.get("_version", 0) + 1, _schedules=schedules)

    def _schedule_keys(self) -> list[Hashable | None]:
        """None stands for a schedule whose Python has to run at each step."""
        return [
            schedule.cache_key() if isinstance(schedule, DecayScheduler) else None
            for schedule in self._schedules.values()
        ]

    def __init__(self, lr: Rate, step_counter: Tensor) -> None:
        self.step_counter = step_counter
        with untraced():
            self._rate = Tensor(0, dtypes.float64)
            self.lr = lr
            self._first_rate = self._rate.item()

    @property
    def lr(self) -> float:
        """The rate of the next step. Assign a number or a schedule."""
        return float(self.lr_value)

    @lr.setter
    def lr(self, lr: Rate) -> None:
        if not callable(lr):
            if not isinstance(lr, Tensor | Real):
                raise ArgumentError(
                    f"The learning rate must be a number or a schedule, not a {type(lr).__name__}. "
                    "Parameters go by keyword, as params=..."
                )
            if not isinstance(lr, Tensor) and not float(lr) >= 0:
                raise ArgumentError(f"The learning rate cannot be negative, but got {lr}.")
            self._rate.assign(lr)
        if (schedule := lr if callable(lr) else None) is not self._schedules.get("lr"):
            self._note_change("lr", schedule)

    @property
    def lr_value(self) -> Tensor:
        """`lr` as a 0-d Tensor, which a compiled step can use."""
        return self._scheduled_value("lr") if "lr" in self._schedules else self._rate

    def _scheduled_value(self, name: str) -> Tensor:
        if not isinstance(schedule := self._schedules[name], DecayScheduler):
            context.interpreter.enter_users_code()
        return Tensor(schedule(self.step_counter.astype(dtypes.float64)), dtypes.float64)

    def _shown(self, name: str) -> str:
        """A setting as `repr` shows it."""
        return f"{name}={self._schedules.get(name) or getattr(self, name)!r}"

    def saved_rate(self) -> Tensor:
        """The number that it was created with, and the one last assigned."""
        return Tensor([self._first_rate, self._rate.item()], dtypes.float64)

    def restore_rate(self, saved: Tensor) -> None:
        """A rate that training had assigned comes back, unless this run was given another."""
        if saved[0].item() == self._first_rate:
            self._rate.assign(saved[1])


class Group(Rated):
    """Parameters whose settings differ from their optimizer's. The settings are attributes."""

    def __init__(self, optimizer: Rated, params: Tensors, **settings: object) -> None:
        super().__init__(_RateOf(optimizer), optimizer.step_counter)
        self._listing = Listing(params)
        for name, value in settings.items():
            setattr(self, name, value)
        self._first_rate = self._rate.item()

    @property
    def params(self) -> tuple[Tensor, ...]:
        return tuple(self._listing.names())

    def __repr__(self) -> str:
        names = [name for name in vars(self) if name[0] != "_" and name != "step_counter"]
        has_own_rate = not isinstance(self._schedules.get("lr"), _RateOf)
        settings = map(self._shown, ["lr", *names] if has_own_rate else names)
        return f"Group({', '.join([f'{len(self.params)} tensors', *settings])})"


class _RateOf(DecayScheduler, pure=True):
    """The schedule of a group that has no rate of its own."""

    def __init__(self, optimizer: Rated) -> None:
        self.optimizer = optimizer

    def call(self, step: Tensor) -> Tensor:
        return self.optimizer.lr_value

    def cache_key(self) -> Hashable:
        """The optimizer has its own schedule in its key."""
        return _RateOf
