"""MobileNetV2 (Sandler et al., 2018)."""

from singa_lite import Tensor, layer

from .blocks import conv, pooled
from .classifier import Classifier

# Expansion, channels, blocks, and the first block's stride.
_STAGES = [
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2),
    (6, 320, 1, 1),
]  # fmt: skip


def _activated(convolution: layer.Conv2d) -> layer.Sequential:
    return layer.Sequential(convolution, layer.BatchNorm2d(), layer.ReLU6())


class InvertedResidual(layer.Layer):
    """Widen, filter each channel alone, and narrow again with no activation."""

    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        wide = inputs * expansion
        self.conv = layer.Sequential(
            *([_activated(conv(wide, 1))] if expansion > 1 else []),
            _activated(conv(wide, 3, stride, group=wide)),
            conv(outputs, 1),
            layer.BatchNorm2d(),
        )
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv(x)
        return x + y if self.has_shortcut else y


class MobileNetV2(Classifier):
    """Images (N, C, H, W) to logits (N, num_classes)."""

    def __init__(self, num_classes: int = 1000, dropout: float = 0.2) -> None:
        self.features, inputs = layer.Sequential(_activated(conv(32, 3, 2))), 32
        for expansion, outputs, count, first_stride in _STAGES:
            for stride in [first_stride] + [1] * (count - 1):
                self.features.append(InvertedResidual(inputs, outputs, stride, expansion))
                inputs = outputs
        self.features.append(_activated(conv(1280, 1)))
        self.dropout, self.fc = layer.Dropout(dropout), layer.Linear(num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.dropout(pooled(self.features(x))))
