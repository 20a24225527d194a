"""U-Net (Ronneberger et al., 2015), padded so that the output has the input's size."""

from collections.abc import Sequence

from singa_lite import Tensor, autograd, layer

from .blocks import conv_bn_relu
from .classifier import Classifier


def _two_convolutions(channels: int) -> layer.Sequential:
    return layer.Sequential(*conv_bn_relu(channels, 3), *conv_bn_relu(channels, 3))


class UNet(Classifier):
    """Images (N, C, H, W) to logits (N, num_classes, H, W). Labels are (N, H, W).

    Each of `widths` after the first works at half the size of the one before.
    """

    def __init__(
        self, num_classes: int = 2, widths: Sequence[int] = (64, 128, 256, 512, 1024)
    ) -> None:
        self.down = [_two_convolutions(width) for width in widths]
        self.pool = layer.MaxPool2d(2, ceil_mode=True)
        self.enlarge = [layer.ConvTranspose2d(width, 2, stride=2) for width in widths[-2::-1]]
        self.up = [_two_convolutions(width) for width in widths[-2::-1]]
        self.head = layer.Conv2d(num_classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = self.pool(skips[-1])
        x = self.down[-1](x)
        for enlarge, block, skip in zip(self.enlarge, self.up, reversed(skips)):
            height, width = skip.shape[2:]  # An odd size comes back one too large.
            x = block(autograd.cat([skip, enlarge(x)[:, :, :height, :width]], 1))
        return self.head(x)
