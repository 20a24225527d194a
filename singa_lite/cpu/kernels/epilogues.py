"""Elementwise work that rides on a product: bias, activation and residual, while they are hot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from singa_lite.backend.sizes import same
from singa_lite.cpu.kernels.formulas import Evaluation, Formula
from singa_lite.cpu.kernels.loops import loop
from singa_lite.cpu.language.buffers import Buffer, Lanes
from singa_lite.cpu.language.expressions import Expr, Index
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.views import View, is_long


class CompiledEpilogue(NamedTuple):
    """What is compiled in. An operand is `whole` if it lies as the product does, and else a row."""

    formula: Formula
    whole: tuple[bool, ...]

    def whole_among(self, operands: Sequence[Buffer]) -> list[Buffer]:
        return [x for x, whole in zip(operands[1:], self.whole[1:]) if whole]

    def apply(
        self, operands: Sequence[Buffer], row: Index, products: Sequence[tuple[Lanes, Expr]]
    ) -> None:
        """Finish some vectors of the row that starts `row` elements into the product."""
        buffers = [x.shifted(row) if whole else x for x, whole in zip(operands, self.whole)]
        outputs, stores = buffers[-len(self.formula.results) :], []
        for at, product in products:
            values = Evaluation(self.formula, buffers, at, {0: product})
            stores += [(y, at, values[term]) for y, term in zip(outputs, self.formula.results)]
        for output, at, value in stores:
            output[at] = value


@dataclass(frozen=True)
class Epilogue:
    """Term 0 of the formula loads the product, which is stored only if it is among the outputs."""

    formula: Formula
    inputs: Sequence[View]
    outputs: Sequence[View]
    product: View

    def _views(self) -> list[View]:
        return [view.broadcast_to(self.product.shape) for view in (*self.inputs, *self.outputs)]

    def _is_whole(self, view: View) -> bool:
        return same(view.strides, self.product.broadcast_to(view.shape).strides)

    def fits(self) -> bool:
        """Whether the product's own offsets can find every operand."""
        *outer, inner = self.product.order

        def is_row(view: View) -> bool:
            still = all(same(view.strides[axis], 0) for axis in outer)
            return still and view.strides[inner] in (0, 1)

        contiguous = is_long(self.product.shape[inner]) and self.product.strides[inner] == 1
        return contiguous and all(self._is_whole(view) or is_row(view) for view in self._views())

    def compiled(self) -> CompiledEpilogue:
        return CompiledEpilogue(self.formula, tuple(map(self._is_whole, self._views())))

    def operands(self) -> list[View]:
        return [view.transpose(self.product.order[-1]) for view in self._views()]

    def alone(self) -> list[Launch]:
        """For a kernel that cannot carry it."""
        return loop(self.formula, self.inputs, self.outputs, self.product)
