"""When compiling costs a function more than it gains, so that it should pause in eager mode."""

_MOST_IN_A_ROW = 12
_MOST_DEBT, _REUSES_PER_PLAN = 64, 16
"""A new plan is a debt, which this many calls that need none pay off."""
_FIRST_PAUSE = 64


class Patience:
    """It counts calls and not seconds, so that a program takes the same course on every run."""

    def __init__(self) -> None:
        self.eager_calls_left = 0
        self._in_a_row, self._debt, self._next_pause = 0, 0.0, _FIRST_PAUSE

    def note_reuse(self) -> None:
        self._in_a_row = 0
        if self._debt > 0:
            self._debt -= 1 / _REUSES_PER_PLAN

    def note_new_plan(self) -> bool:
        """Whether a pause begins. Each is twice as long as the last."""
        self._in_a_row += 1
        self._debt += 1
        if self._in_a_row < _MOST_IN_A_ROW and self._debt < _MOST_DEBT:
            return False
        # Afterwards, a few calls show whether it has settled.
        self._in_a_row = min(self._in_a_row, _MOST_IN_A_ROW - 3)
        self._debt = min(self._debt, _MOST_DEBT - 3)
        self.eager_calls_left, self._next_pause = self._next_pause, 2 * self._next_pause
        return True
