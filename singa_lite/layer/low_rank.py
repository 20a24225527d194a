"""LoRA (Hu et al., 2021): training a small correction to a frozen matrix."""

from collections.abc import Iterator
from typing import Any

from singa_lite import initializer, tensor
from singa_lite.autograd import Parameter, Tensor, no_grad
from singa_lite.core.tracer import untraced
from singa_lite.errors import ArgumentError, StateError
from singa_lite.layer.base import Layer, parameter_dtype
from singa_lite.layer.named_tensors import name_members
from singa_lite.layer.ownership import layers_in
from singa_lite.layer.patterns import aliases_in, matching

__all__ = ["LowRank", "add_lora", "merge_lora"]


class LowRank(Layer):
    """Takes a matrix like `weight` to weight + A @ B * alpha / rank. B starts as zeros."""

    def __init__(self, weight: Tensor, rank: int, alpha: float) -> None:
        rows, columns = weight.shape
        bound = max(rows, 1) ** -0.5
        self.A = Parameter(
            initializer.uniform((rows, rank), -bound, bound), parameter_dtype(weight)
        )
        self.B = Parameter(tensor.zeros((rank, columns)), parameter_dtype(weight))
        self.rank, self.alpha, self.scale = rank, alpha, alpha / rank

    def forward(self, weight: Tensor) -> Tensor:
        return (weight + self.A @ (self.B * self.scale)).astype(weight.dtype)

    def product(self, x: Tensor) -> Tensor:
        """x times the correction, which is never formed."""
        return x @ self.A * self.scale @ self.B

    def merged(self, weight: Tensor, name: str | None) -> Tensor:
        """The corrected weight, as one that an export stores under `name`."""
        with no_grad(), untraced():
            merged = Parameter(self(weight))
        merged.name = name
        return merged


def add_lora(net: Layer, *patterns: str, rank: int = 8, alpha: float | None = None) -> list[str]:
    """Freeze `net`, and give its matrices a trainable correction. Returns their names.

    It adapts the weight of each Linear, and of each matrix product in an imported model, or those
    whose names match a pattern as in `Layer.freeze`. `alpha` defaults to the rank. The outputs are
    unchanged until training starts, and an export merges the corrections into the weights.
    """
    if rank < 1:
        raise ArgumentError(f"LoRA needs a rank of at least 1, but got {rank}.")
    net.get_params()  # Raises if they have yet to be created.
    candidates = {
        prefix + key: (owner, key, weight)
        for prefix, owner in _adaptable(net)
        for key, weight in owner.matmul_weights().items()
    }
    names = matching(candidates, patterns, aliases_in(net))
    if not names:
        raise ArgumentError(f"{type(net).__name__} has no Linear or imported matrix to adapt.")
    if adapted := [name for name in names if candidates[name][1] in candidates[name][0].adapters]:
        raise StateError(f"{adapted[0]} has LoRA already. Call merge_lora first.")
    net.freeze()
    for owner, key, weight in map(candidates.__getitem__, names):
        owner.adapters = {**owner.adapters, key: LowRank(weight, rank, alpha or rank)}
    for _, member in net.walk():
        if isinstance(member, LowRank):
            member.unfreeze()
    name_members(net)
    return names


def merge_lora(net: Layer) -> None:
    """Add each correction into its weight, and remove it. The weights stay frozen."""
    for _, owner in _adaptable(net):
        for key, adapter in owner.adapters.items():
            weight = owner.matmul_weights()[key]
            merged = adapter.merged(weight, weight.name)
            if key in vars(owner) or key in owner._ties:  # Another layer may share the old one.
                merged.requires_grad = weight.requires_grad
                setattr(owner, key, merged)
            else:
                weight.data = merged
        owner.adapters = {}


def _adaptable(net: Layer) -> Iterator[tuple[str, Any]]:
    """The layers with `matmul_weights` and `adapters`, each after its members' prefix."""
    return ((prefix, layer) for prefix, layer in layers_in(net) if hasattr(layer, "matmul_weights"))
