"""Residual networks (He et al., 2015)."""

from collections.abc import Sequence

from singa_lite import Tensor, autograd, layer

from .classifier import Classifier


def conv(channels: int, size: int, stride: int = 1) -> layer.Conv2d:
    return layer.Conv2d(channels, size, stride=stride, padding=size // 2, bias=False)


class BasicBlock(layer.Layer):
    def __init__(self, channels: int, stride: int) -> None:
        self.conv1, self.bn1 = conv(channels, 3, stride), layer.BatchNorm2d()
        self.conv2, self.bn2 = conv(channels, 3), layer.BatchNorm2d()
        projection = [conv(channels, 1, stride), layer.BatchNorm2d()] if stride > 1 else []
        self.downsample = layer.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        y = autograd.relu(self.bn1(self.conv1(x)))
        return autograd.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet(Classifier):
    """Images (N, C, H, W) to logits (N, num_classes), with `depths` blocks in each of four stages.

    `small_images` swaps the 7x7 stem and its pooling, which shrink an image fourfold, for a 3x3.
    """

    def __init__(
        self, depths: Sequence[int], num_classes: int = 1000, small_images: bool = False
    ) -> None:
        self.conv1, self.bn1 = conv(64, 3) if small_images else conv(64, 7, 2), layer.BatchNorm2d()
        self.maxpool = layer.Sequential() if small_images else layer.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            layer.Sequential(
                *[BasicBlock(64 << stage, 2 if stage and not i else 1) for i in range(depth)]
            )
            for stage, depth in enumerate(depths)
        )
        self.fc = layer.Linear(num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(autograd.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: Tensor = self.fc(autograd.flatten(autograd.globalaveragepool(x)))
        return logits


def resnet18(num_classes: int = 1000, small_images: bool = False) -> ResNet:
    return ResNet((2, 2, 2, 2), num_classes, small_images)
