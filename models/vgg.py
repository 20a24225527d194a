"""VGG (Simonyan and Zisserman, 2014)."""

from singa_lite import Tensor, layer
from singa_lite.errors import ArgumentError

from .blocks import conv_bn_relu
from .classifier import Classifier

_CONVOLUTIONS = {11: (1, 1, 2, 2, 2), 13: (2,) * 5, 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


class VGG(Classifier):
    """Images (N, C, H, W), at least 32 by 32, to logits (N, num_classes).

    `depth` is 11, 13, 16 or 19. `small_images` swaps the two wide hidden layers for none.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        depth: int = 16,
        batch_norm: bool = False,
        small_images: bool = False,
    ) -> None:
        if depth not in _CONVOLUTIONS:
            raise ArgumentError(f"VGG has a depth among {list(_CONVOLUTIONS)}, not {depth}.")
        self.features = layer.Sequential()
        for channels, count in zip((64, 128, 256, 512, 512), _CONVOLUTIONS[depth]):
            for _ in range(count):
                plain = [layer.Conv2d(channels, 3, padding=1), layer.ReLU()]
                self.features.layers += conv_bn_relu(channels, 3) if batch_norm else plain
            self.features.append(layer.MaxPool2d(2))
        self.pool = layer.AdaptiveAvgPool2d(1 if small_images else 7)
        self.classifier = layer.Sequential(layer.Flatten())
        for _ in range(0 if small_images else 2):
            self.classifier.layers += [layer.Linear(4096), layer.ReLU(), layer.Dropout()]
        self.classifier.append(layer.Linear(num_classes))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.pool(self.features(x)))
        return logits
