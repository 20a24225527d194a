"""The vision transformer (Dosovitskiy et al., 2020)."""

from singa_lite import Parameter, Tensor, autograd, initializer, layer, tensor
from singa_lite.errors import ShapeError

from .classifier import Classifier


class ViT(Classifier):
    """Images (N, C, H, W) to logits (N, num_classes). The default sizes are ViT-B/16's.

    The first input settles H and W, which are multiples of `patch_size`.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        patch_size: int = 16,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        dropout: float = 0.0,
    ) -> None:
        self.patch_size, self.width = patch_size, width
        self.patches = layer.Conv2d(width, patch_size, stride=patch_size)
        self.class_token = Parameter(tensor.zeros(width))
        self.blocks = [
            layer.TransformerEncoderLayer(width, heads, 4 * width, dropout, "gelu", 1e-6, True)
            for _ in range(depth)
        ]
        self.norm, self.head = layer.LayerNorm(width, 1e-6), layer.Linear(width, num_classes)

    def initialize(self, x: Tensor) -> None:
        if x.ndim != 4 or x.shape[2] % self.patch_size or x.shape[3] % self.patch_size:
            raise ShapeError(f"ViT cannot cut {x.shape} into patches of {self.patch_size} pixels.")
        count = x.shape[2] * x.shape[3] // self.patch_size**2
        self.positions = Parameter(initializer.normal((1 + count, self.width), 0.02))

    def forward(self, x: Tensor) -> Tensor:
        grid = self.patches(x)
        patches = grid.reshape(*grid.shape[:2], grid.shape[2] * grid.shape[3]).swapaxes(1, 2)
        first = self.class_token.broadcast_to(x.shape[0], 1, self.width)
        x = autograd.cat([first, patches], 1) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x[:, 0]))
