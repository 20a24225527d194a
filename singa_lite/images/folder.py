"""A data set with a folder of images for each class."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from singa_lite.backend import NumpyArray
from singa_lite.core.tree import Tree
from singa_lite.errors import ArgumentError
from singa_lite.images.reading import Mode, read_image

__all__ = ["ImageFolder"]

_SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif",
    ".tiff", ".webp",
}  # fmt: skip


class ImageFolder:
    """The examples (image, label) from files such as root/cat/1.jpg, at any depth below the class.

    `read_image` reads each in `mode`, and `transform` then changes it. A label is a position in
    `classes`, by default the sorted names of the folders. Give a validation set the training set's,
    since it may lack some. `samples` lists each (path, label), and `targets` the labels. Names that
    start with a dot are left out.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[NumpyArray], Tree] | None = None,
        *,
        mode: Mode = "RGB",
        classes: Sequence[str] | None = None,
    ) -> None:
        self.root, self.transform, self.mode = Path(root).expanduser(), transform, mode
        found = {x.name: [*_images_in(x)] for x in _visible_in(self.root) if x.is_dir()}
        if not any(found.values()):
            raise FileNotFoundError(
                f"{root} needs a folder of images for each class, but has none."
            )
        if classes is None and (empty := [name for name in found if not found[name]]):
            raise FileNotFoundError(
                f"The folders {empty} in {root} have no images. Remove them, or list `classes`."
            )
        self.classes = list(found if classes is None else classes)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        if unknown := [name for name in found if found[name] and name not in self.class_to_idx]:
            raise ArgumentError(f"{root} has images of {unknown}, which are not among `classes`.")
        self.samples = [(path, self.class_to_idx[name]) for name in found for path in found[name]]
        self.targets = [label for _, label in self.samples]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tree, int]:
        path, label = self.samples[index]
        image = read_image(path, self.mode)
        try:
            return image if self.transform is None else self.transform(image), label
        except Exception as error:
            error.add_note(f"The image is {path}.")
            raise


def _visible_in(folder: Path) -> list[Path]:
    return sorted((x for x in folder.iterdir() if x.name[0] != "."), key=lambda x: x.name)


def _images_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """It follows links, except back to a folder that it is already in."""
    if (real := folder.resolve()) in above:
        return
    for entry in _visible_in(folder):
        if entry.is_dir():
            yield from _images_in(entry, (*above, real))
        elif entry.suffix.lower() in _SUFFIXES:
            yield entry
