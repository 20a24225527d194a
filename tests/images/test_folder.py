import numpy as np
import pytest
from PIL import Image

import singa_lite
from singa_lite import autograd, data, images, layer, model, opt
from singa_lite.errors import ArgumentError, ShapeError


@pytest.fixture
def root(tmp_path):
    rng = np.random.default_rng(0)
    for i, name in enumerate(
        ["dog/b.PNG", "dog/more/a.jpg", "cat/z.png", "cat/y.bmp", ".old/x.png"]
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(9 + i, 12, 3), dtype=np.uint8)).save(
            tmp_path / name
        )
    for name in "README.txt", "cat/notes.txt", "cat/._z.png":
        (tmp_path / name).touch()
    (tmp_path / "dog/more/back").symlink_to(tmp_path / "dog")
    return tmp_path


def test_it_lists_the_images_of_each_class(root):
    folder = images.ImageFolder(root)
    assert folder.classes == ["cat", "dog"] and folder.targets == [0, 0, 1, 1]
    assert [path.name for path, _ in folder.samples] == ["y.bmp", "z.png", "b.PNG", "a.jpg"]
    assert images.ImageFolder(root, classes=["ant", "dog", "cat"]).targets == [2, 2, 1, 1]


def test_mistakes_are_named(root):
    with pytest.raises(ArgumentError, match="dog"):
        images.ImageFolder(root, classes=["cat"])
    with pytest.raises(FileNotFoundError, match="for each class"):
        images.ImageFolder(root / "cat")
    with pytest.raises(ShapeError, match=r"y\.bmp"):
        images.ImageFolder(root, images.RandomCrop(50))[0]
    (root / "cat/bad.jpg").write_text("Not found")
    with pytest.raises(OSError, match=r"bad\.jpg"):
        list(data.DataLoader(images.ImageFolder(root), 1, workers=2))
    (root / "eel").mkdir()
    with pytest.raises(FileNotFoundError, match="eel"):
        images.ImageFolder(root)


def test_augmented_training_repeats_with_any_number_of_workers(root):
    augment = [images.RandomResizedCrop(6), images.RandomHorizontalFlip(), images.ColorJitter(0.4)]
    folder, losses = images.ImageFolder(root, images.Compose(augment)), []
    for workers in 0, 3:
        singa_lite.seed(0)
        net, loader = (
            model.Sequential(layer.Flatten(), layer.Linear(2)),
            data.DataLoader(folder, 2, workers=workers),
        )
        history = net.fit(
            loader, loss=autograd.softmax_cross_entropy, optimizer=opt.SGD(0), epochs=3
        )
        losses.append(history["loss"])
    assert losses[0] == losses[1] and len(set(losses[0])) == 3
