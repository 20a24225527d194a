"""Xception (Chollet, 2016)."""

from singa_lite import Tensor, layer

from .blocks import conv, pooled
from .classifier import Classifier


def _separable(channels: int) -> list[layer.Layer]:
    return [layer.SeparableConv2d(channels, 3, padding=1), layer.BatchNorm2d()]


class Block(layer.Layer):
    """A shortcut around separable convolutions of the given widths, then maybe a halving."""

    def __init__(self, *widths: int, halves: bool, starts_with_relu: bool = True) -> None:
        steps = [step for width in widths for step in (layer.ReLU(), *_separable(width))]
        self.body = layer.Sequential(*steps[0 if starts_with_relu else 1 :])
        self.shortcut = layer.Sequential()
        if halves:
            self.body.append(layer.MaxPool2d(3, 2, 1))
            self.shortcut = layer.Sequential(conv(widths[-1], 1, 2), layer.BatchNorm2d())

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.body(x) + self.shortcut(x)
        return y


class Xception(Classifier):
    """Images (N, C, H, W), 299 by 299 in the paper, to logits (N, num_classes)."""

    def __init__(self, num_classes: int = 1000) -> None:
        self.features = layer.Sequential(
            *(layer.Conv2d(32, 3, stride=2, bias=False), layer.BatchNorm2d(), layer.ReLU()),
            *(layer.Conv2d(64, 3, bias=False), layer.BatchNorm2d(), layer.ReLU()),
            Block(128, 128, halves=True, starts_with_relu=False),
            Block(256, 256, halves=True),
            Block(728, 728, halves=True),
            *[Block(728, 728, 728, halves=False) for _ in range(8)],
            Block(728, 1024, halves=True),
            *(*_separable(1536), layer.ReLU()),
            *(*_separable(2048), layer.ReLU()),
        )
        self.fc = layer.Linear(num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(pooled(self.features(x)))
