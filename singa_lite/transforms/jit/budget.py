"""When a recording has gathered so much that a new one should take its place."""

import math
import weakref

from singa_lite.core.cell import Cell
from singa_lite.transforms.jit.recording import Recording


class _Allowance:
    """For an amount that grows: `times` the most that one call has added to it, plus `spare`."""

    def __init__(self, times: int, spare: int) -> None:
        self.times, self.spare = times, spare
        self.last = self.largest_step = 0

    def is_exceeded_by(self, amount: int) -> bool:
        self.largest_step, self.last = max(self.largest_step, amount - self.last), amount
        return amount > self.spare + self.times * self.largest_step


class Budget:
    """A recording never forgets a traced value, and keeps alive every model that it has served."""

    def __init__(self) -> None:
        self._values = _Allowance(times=32, spare=2**15)
        self._state_bytes = _Allowance(times=2, spare=2**26)
        self._earlier_state = weakref.WeakValueDictionary[int, Cell]()
        """That of the recordings before. What comes back is in use, and so costs nothing."""

    def is_spent(self, recording: Recording) -> bool:
        """To be asked after each call that added to it. If so, it starts over for the next one."""
        new_state = [cell for cell in [*recording.state] if id(cell) not in self._earlier_state]
        state_bytes = sum(math.prod(x.held.shape) * x.held.dtype.itemsize for x in new_state)
        has_many_values = self._values.is_exceeded_by(len(recording.trace) + recording.entries_made)
        if not (self._state_bytes.is_exceeded_by(state_bytes) or has_many_values):
            return False
        self._earlier_state.update({id(cell): cell for cell in new_state})
        self._values.last = self._state_bytes.last = 0
        return True
