"""Direct convolution and its two adjoints, as products over a view of the image's patches.

`patches` is (N, C, *positions, *kernel), w is (M, C / groups, *kernel), y is (N, M, *positions).
"""

from singa_lite.native.launch import Launch
from singa_lite.native.products import contract, contract_into
from singa_lite.native.views import View, coalesce, joined


def _grouped(patches: View, w: View, y: View) -> tuple[View, View, View, range, range]:
    """The three with a group axis before their channels; then the position and the tap axes."""
    groups, rank = patches.shape[1] // max(w.shape[1], 1) or 1, w.ndim - 2
    views = patches.split(1, groups), w.split(0, groups), y.split(1, groups)
    return *views, range(3, 3 + rank), range(-rank, 0)


def forward(patches: View, w: View, y: View) -> list[Launch]:
    patches, w, y, positions, taps = _grouped(patches, w, y)
    return contract(
        patches.transpose(1, 0, *positions, *taps, 2),
        w.transpose(0, *taps, 2, 1),
        y.transpose(1, 0, *positions, 2),
        batch_rank=1,
    )


def weight_gradient(patches: View, w: View, y: View) -> list[Launch]:
    patches, w, y, positions, taps = _grouped(patches, w, y)
    return contract(
        patches.transpose(1, *taps, 2, 0, *positions),
        y.transpose(1, 0, *positions, 2),
        w.transpose(0, *taps, 2, 1),
        batch_rank=1,
    )


def input_gradient(patches: View, w: View, y: View) -> list[Launch]:
    """Add each position's y @ w into its patch, so that no stride wastes products on zeros."""
    patches, w, y, positions, taps = _grouped(patches, w, y)
    x_run, w_run = (x.transpose(-1, 2) for x in (patches, w))
    x_merged, w_merged = coalesce([x_run, w_run], range(2))
    if w.shape[2] % 16 == 0 or x_merged.ndim != 1:
        return contract_into(
            y.transpose(1, 0, *positions, 2),
            w.transpose(0, *taps, 1, 2),
            patches.transpose(1, 0, *positions, *taps, 2),
            tap_rank=len(taps),
            columns_overlap=False,
        )
    # Few channels would leave lanes empty, so the last axis of taps joins them. The rows of a tile
    # then go down the image: side by side they would overlap, and wait for each other's stores.
    return contract_into(
        y.transpose(1, 0, *positions[::-1], 2),
        joined(w.transpose(0, *taps[:-1], 1), w_merged),
        joined(patches.transpose(1, 0, *positions[::-1], *taps[:-1]), x_merged),
        tap_rank=len(taps) - 1,
        columns_overlap=True,
    )
