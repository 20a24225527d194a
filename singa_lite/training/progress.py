"""What `fit` shows while it runs."""

import sys
import time
from typing import Self

from singa_lite.training.figures import Figures
from singa_lite.training.history import Logs


class Progress:
    """One epoch: a bar on a terminal, then a line. Off a terminal the line needs `verbose`."""

    def __init__(self, title: str, batches: int | None, verbose: bool | None) -> None:
        from tqdm import tqdm  # Only those who train should wait for its import.

        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self.title, self.start = title, time.monotonic()
        self.prints = on_terminal if verbose is None else verbose
        self.bar = None
        if self.prints and on_terminal:
            self.bar = tqdm(desc=title, total=batches, unit="batch", leave=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.bar is not None:
            self.bar.close()

    def advance(self, figures: Figures) -> None:
        if self.bar is not None and self.bar.update():
            self.bar.set_postfix_str(_formatted({"loss": figures.loss}))

    def report(self, logs: Logs) -> None:
        if self.prints:
            seconds = time.monotonic() - self.start
            print(f"{self.title}  {_formatted(logs)}  ({seconds:.1f} s)", flush=True)


def _formatted(logs: Logs) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in logs.items())
