"""An optimizer's state by name, as `get_states` gives it and a checkpoint holds it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from singa_lite.autograd import Tensor
from singa_lite.backend import NumpyArray
from singa_lite.core.transaction import transaction
from singa_lite.errors import StateError
from singa_lite.opt.accumulation import TOTAL, Accumulator
from singa_lite.opt.groups import Rated

States = Mapping[str, Tensor | NumpyArray | Mapping[str, Tensor | NumpyArray]]


class Snapshots(NamedTuple):
    """Takes and restores those of the optimizer that has these parts."""

    parameters: Mapping[str, Tensor]
    counters: Mapping[str, Tensor]
    rates: Mapping[str, Rated]
    accumulator: Accumulator

    def take(self) -> dict[str, Any]:
        states: dict[str, Any] = {name: Tensor(t) for name, t in self.counters.items()}
        states |= {name: rated.saved_rate() for name, rated in self.rates.items()}
        names = {parameter: name for name, parameter in self.parameters.items()}
        # The order of accumulation decides the last bits of a clipped gradient, so it is kept.
        for parameter in dict.fromkeys([*self.accumulator.parameters, *names]):
            if parameter in names:
                for slot, value in self.accumulator.memory[parameter].tensors.items():
                    states.setdefault(slot, {})[names[parameter]] = Tensor(value)
        return states

    def restore(self, states: States) -> None:
        if problems := list(self._misfits(states)):
            raise StateError(f"The optimizer's state does not fit: {'; '.join(problems[:10])}.")
        # Before gradients had weights, each call was one share.
        states = {"accumulation_shares": states.get("calls_since_update", Tensor(0)), **states}
        memory = self.accumulator.memory
        accumulating: tuple[Tensor, ...] = ()
        # Compiled steps hold on to the tensors, so those are written to and never replaced.
        with transaction():
            for slots in memory.slots.values():
                for slot in slots.tensors.values():
                    slot.assign(0)
            for counter in self.counters.values():
                counter.assign(0)
            for key, value in states.items():
                if isinstance(value, Mapping):
                    for name, given in value.items():
                        memory[self.parameters[name]].restore(key, Tensor(given))
                    if key == TOTAL:
                        accumulating = tuple(self.parameters[name] for name in value)
                elif key in self.counters:
                    self.counters[key].assign(value)
                else:
                    self.rates[key].restore_rate(Tensor(value))
            self.accumulator.restore(accumulating)

    def _misfits(self, states: States) -> Iterator[str]:
        shapes = {name: counter.shape for name, counter in self.counters.items()}
        shapes |= dict.fromkeys(self.rates, (2,))
        for key, value in states.items():
            if not isinstance(value, Mapping):
                if key not in shapes:
                    yield f"{key!r} is extra"
                elif np.shape(value) != shapes[key]:
                    yield f"{key!r} has shape {np.shape(value)}, not {shapes[key]}"
                continue
            for name, given in value.items():
                if name not in self.parameters:
                    yield f"{key!r} is given for {name!r}, which this optimizer does not train"
                elif np.shape(given) not in ((), wanted := self.parameters[name].shape):
                    yield f"{key!r} of {name!r} has shape {given.shape}, not {wanted}"
