"""Einstein summation, as a chain of matrix products."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from singa_lite.core.composite import Composite
from singa_lite.core.operator import Inputs, promoted
from singa_lite.core.tensor import Tensor
from singa_lite.errors import ArgumentError, ShapeError
from singa_lite.ops.reductions import ReduceSum

__all__ = ["Einsum", "einsum"]

Labels: TypeAlias = list[str | int]
"""A letter for each axis, or for one under an ellipsis its distance from the ellipsis's end."""

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    x: Tensor
    labels: Labels

    def sizes(self, labels: Labels) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Labels) -> Tensor:
        order = [self.labels.index(label) for label in labels]
        return self.x if order == sorted(order) else self.x.transpose(order)

    def summed_to(self, wanted: Labels) -> "_Term":
        axes = tuple(a for a, label in enumerate(self.labels) if label not in wanted)
        kept = [label for label in self.labels if label in wanted]
        return _Term(ReduceSum(axes)(self.x), kept) if axes else self

    def diagonal(self) -> "_Term":
        """With no label twice."""
        for label, count in Counter(self.labels).items():
            if count > 1:
                same = [a for a, other in enumerate(self.labels) if other == label]
                rest = [a for a in range(self.x.ndim) if a not in same]
                n, x = self.x.shape[same[0]], self.x.transpose(*rest, *same)
                if any(size != n for size in x.shape[len(rest) :]):
                    raise ShapeError(f"needs equal sizes for {label!r} in {self.x.shape}.")
                flat = x.reshape(*x.shape[: len(rest)], math.prod([n] * count))
                stride = sum(math.prod([n] * power) for power in range(count))
                return _Term(
                    flat[..., ::stride], [*[self.labels[a] for a in rest], label]
                ).diagonal()
        return self


def _product(a: _Term, b: _Term, wanted: Labels) -> _Term:
    a, b = a.summed_to(wanted + b.labels), b.summed_to(wanted + a.labels)
    shared = [label for label in a.labels if label in b.labels]
    sizes = []
    for label, n, m in zip(shared, a.sizes(shared), b.sizes(shared)):
        if n != m and 1 not in (n, m):
            raise ShapeError(f"needs one size for {label!r}, but got {n} and {m}.")
        sizes.append(m if n == 1 else n)
    batch, inner = ([x for x in shared if (x in wanted) == kept] for kept in (True, False))
    depth = [n for label, n in zip(shared, sizes) if label in inner]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (a, b))

    def matrices(term: _Term, own: Labels) -> Tensor:
        x, shape = term.arranged(batch + own + inner), (*term.sizes(batch + own), *depth)
        x = x if x.shape == shape else x.broadcast_to(shape)
        return x.reshape(*term.sizes(batch), math.prod(term.sizes(own)), math.prod(depth))

    left, right = matrices(a, rows), matrices(b, columns).swapaxes(-1, -2)
    y = left @ right if inner else left * right
    return _Term(
        y.reshape((*y.shape[:-2], *a.sizes(rows), *b.sizes(columns))), batch + rows + columns
    )


def _labels(term: str, rank: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ShapeError(f"cannot label {rank} axes with {term!r}.")
    return [*before, *range(hidden, 0, -1), *after]


@dataclass(frozen=True)
class Einsum(Composite, cached=True):
    """NumPy's `einsum`. Operands are multiplied from left to right."""

    equation: str

    def prepare(self, inputs: Sequence[Any]) -> Inputs:
        return promoted(inputs)

    def forward(self, *xs: Tensor) -> Tensor:
        operands, wanted = self._parse(xs)
        result, *rest = (_Term(x, labels).diagonal() for x, labels in zip(xs, operands))
        for i, term in enumerate(rest):
            later = [label for other in rest[i + 1 :] for label in other.labels]
            result = _product(result, term, wanted + later)
        return result.summed_to(wanted).arranged(wanted)

    def _parse(self, xs: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
        left, arrow, right = self.equation.replace(" ", "").partition("->")
        terms = left.split(",")
        if len(terms) != len(xs) or not all(re.fullmatch(_TERM, t) for t in (*terms, right)):
            raise ArgumentError(f"needs an equation like 'ij,jk->ik' with {len(xs)} operands.")
        operands = [_labels(term, x.ndim) for term, x in zip(terms, xs)]
        counts = Counter(label for labels in operands for label in labels)
        if not arrow:
            right = "..." + "".join(sorted(x for x in left if counts[x] == 1))
        hidden = sum(isinstance(label, int) for label in counts) if "..." in right else 0
        wanted = _labels(right, len(right.replace("...", "")) + hidden)
        if len(set(wanted)) < len(wanted) or not set(wanted) <= set(counts):
            raise ArgumentError("needs output labels that differ, and that an operand has.")
        return operands, wanted


def einsum(equation: str, *operands: Any) -> Tensor:
    """NumPy's `einsum`, as in `einsum("bij,bjk->bik", a, b)`."""
    return Einsum(equation)(*operands)
