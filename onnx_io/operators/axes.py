"""Small rearrangements, under the names by which `control.py` imports them."""

from singa_lite.ops.axes import filled, moved_axis, resized

__all__ = ["filled", "moved_axis", "resized"]
