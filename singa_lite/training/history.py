"""What `fit` returns."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Logs = dict[str, float]


class History(dict[str, list[float]]):
    """Each figure's value per epoch: "loss", the metrics, and those again as "val_loss" etc."""

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """A Matplotlib figure with a panel per metric, also saved to `path` if there is one."""
        try:
            from matplotlib import figure, ticker
        except ImportError:
            raise ImportError("Plotting needs Matplotlib: pip install matplotlib") from None

        names = list(dict.fromkeys(name.removeprefix("val_") for name in self)) or ["loss"]
        picture = figure.Figure((4.5 * len(names), 3.5), layout="constrained")
        for name, panel in zip(names, picture.subplots(1, len(names), squeeze=False)[0]):
            for key, label in (name, "training"), (f"val_{name}", "validation"):
                values = self.get(key, [])
                panel.plot(range(1, len(values) + 1), values, ".-", label=label if values else "")
            panel.set_title(name, parse_math=False)
            panel.set_xlabel("epoch")
            panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
            if f"val_{name}" in self:
                panel.legend()
        if path is not None:
            picture.savefig(path)
        return picture
