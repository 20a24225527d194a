"""An image file as the array of what a viewer would show."""

import os
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from singa_lite.backend import NumpyArray
from singa_lite.errors import ArgumentError

__all__ = ["read_image"]

Mode = Literal["L", "RGB", "RGBA"]

_TIFF_BITS_PER_SAMPLE, _TIFF_PHOTOMETRIC = 258, 262


def read_image(
    path: str | os.PathLike[str], mode: Mode = "RGB", background: float = 1.0
) -> NumpyArray:
    """float32 (C, H, W) from 0 to 1, turned upright as the file's EXIF data says.

    `mode` is "L" for one grey channel, "RGB" or "RGBA". Without an alpha channel, transparent
    parts show the grey level `background`. Files of 16-bit grey keep their precision, those of
    16-bit colour are read to 8 bits, and floats stay as they are.
    """
    if mode not in ("L", "RGB", "RGBA"):
        raise ArgumentError(f"mode must be 'L', 'RGB' or 'RGBA', but got {mode!r}.")
    with open(path, "rb") as file:
        try:
            with Image.open(file) as image:
                is_deep = image.mode.startswith(("I", "F"))
                color, alpha = _deep_grey(image) if is_deep else _eight_bits(image, mode == "L")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            is_unknown = isinstance(error, UnidentifiedImageError)
            cause = "it is in no format that Pillow knows" if is_unknown else error
            raise OSError(f"Cannot read the image {os.fspath(path)}: {cause}") from error
    if mode != "L" and len(color) == 1:
        color = color.repeat(3, 0)
    if mode == "RGBA":
        return np.concatenate([color, np.ones_like(color[:1]) if alpha is None else alpha])
    return color if alpha is None else color * alpha + np.float32(background) * (1 - alpha)


def _eight_bits(image: Image.Image, as_grey: bool) -> tuple[NumpyArray, NumpyArray | None]:
    """The colour channels, and the opacity if the file has one."""
    ImageOps.exif_transpose(image, in_place=True)
    alpha = None
    if image.mode in ("LA", "PA", "RGBA") or "transparency" in image.info:
        image = image.convert("RGBA")
        alpha = _planes(image.getchannel("A"), 255)
    return _planes(image.convert("L" if as_grey else "RGB"), 255), alpha


def _deep_grey(image: Image.Image) -> tuple[NumpyArray, NumpyArray | None]:
    """Pillow's `convert` would clip these values at 255, and so turn most of the image white."""
    tags = getattr(image, "tag_v2", {})
    (bits,) = tags.get(_TIFF_BITS_PER_SAMPLE, (16,))[:1]
    if image.mode == "I" and image.format not in ("PNG", "PPM"):
        raise ValueError("its integers are signed or have 32 bits, so nothing says which is white")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        return _planes(image, 1), None
    grey, clear = _planes(image, 2**bits - 1), image.info.get("transparency")
    alpha = None if clear is None else (np.asarray(image)[None] != clear).astype(np.float32)
    return 1 - grey if tags.get(_TIFF_PHOTOMETRIC) == 0 else grey, alpha  # 0 means "0 is white".


def _planes(image: Image.Image, white: int) -> NumpyArray:
    planes = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).astype(np.float32, order="C")
    planes /= white
    return planes
