import colorsys

import numpy as np
import pytest
from PIL import Image, ImageEnhance

import singa_lite
from singa_lite import images
from singa_lite.errors import DTypeError, ShapeError
from tests.checks import assert_close

PIXELS = np.random.default_rng(0).integers(256, size=(10, 14, 3), dtype=np.uint8)
IMAGE = (PIXELS.transpose(2, 0, 1) / 255).astype("f")
IMAGE.flags.writeable = False


@pytest.fixture(autouse=True)
def seeded():
    singa_lite.seed(0)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("size", "shape"), [(6, (6, 8)), ((15, 5), (15, 5))])
def test_resize_is_pytorchs_with_antialiasing(size, shape, mode):
    torch = pytest.importorskip("torch")
    want = torch.nn.functional.interpolate(
        torch.tensor(IMAGE[None]), shape, mode=mode, antialias=True
    )
    assert_close(images.Resize(size, mode)(IMAGE), want[0])


@pytest.mark.parametrize(
    ("transform", "want"),
    [
        (images.CenterCrop(4), IMAGE[:, 3:7, 5:9]),
        (images.CenterCrop((13, 2)), np.pad(IMAGE[:, :, 6:8], [(0, 0), (1, 2), (0, 0)])),
        (images.RandomCrop((12, 16), 1, "edge"), np.pad(IMAGE, [(0, 0), (1, 1), (1, 1)], "edge")),
        (images.RandomResizedCrop(10, (1, 1), (1, 1)), IMAGE[:, :, 2:12]),
        (images.RandomHorizontalFlip(1), IMAGE[:, :, ::-1]),
        (images.RandomHorizontalFlip(0), IMAGE),
        (images.RandomVerticalFlip(1), IMAGE[:, ::-1]),
        (
            images.RandomRotation((90, 90), fill=0.5),
            np.pad(
                np.rot90(IMAGE, 1, (1, 2))[:, 2:12], [(0, 0), (0, 0), (2, 2)], constant_values=0.5
            ),
        ),
        (images.RandomGrayscale(1), np.tensordot([[0.299, 0.587, 0.114]] * 3, IMAGE, 1)),
        (images.Normalize([0, 1, 2], 2), (IMAGE - np.arange(3).reshape(3, 1, 1)) / 2),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_transform_with_no_choice(transform, want):
    assert_close(result := transform(IMAGE), want)
    assert result.dtype == np.float32


@pytest.mark.parametrize("name", ["Brightness", "Contrast", "Color"])
def test_jitter_is_pillows_enhancement(name):
    want = np.asarray(getattr(ImageEnhance, name)(Image.fromarray(PIXELS)).enhance(1.4)) / 255
    jitter = images.ColorJitter(**{name.lower().replace("color", "saturation"): (1.4, 1.4)})
    assert_close(result := jitter(IMAGE), want.transpose(2, 0, 1), 0.008)
    assert result.dtype == np.float32


def test_hue_turns_as_in_hsv():
    def turned(rgb):
        hue, saturation, value = colorsys.rgb_to_hsv(*rgb)
        return colorsys.hsv_to_rgb((hue - 0.3) % 1, saturation, value)

    assert_close(images.ColorJitter(hue=(-0.3, -0.3))(IMAGE), np.apply_along_axis(turned, 0, IMAGE))


def test_random_boxes_reach_every_place_and_keep_their_bounds():
    numbered = np.arange(12, dtype="f").reshape(1, 3, 4)
    assert {images.RandomCrop(2)(numbered)[0, 0, 0] for _ in range(100)} == {0, 1, 2, 4, 5, 6}
    erase = images.RandomErasing(1, (0.2, 0.3))
    shares = [1 - erase(np.ones((1, 60, 60), "f")).mean() for _ in range(50)]
    assert 0.19 < min(shares) < 0.22 and 0.28 < max(shares) < 0.31


def test_other_layouts_are_refused():
    with pytest.raises(DTypeError, match="read_image"):
        images.Resize(4)(Image.fromarray(PIXELS))
    with pytest.raises(ShapeError, match="channels"):
        images.Normalize([0, 0, 0], 1)(IMAGE[:1])
