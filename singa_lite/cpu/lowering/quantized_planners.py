"""How the quantized primitives are planned, once `passes/quantized.py` has respelled them."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import cast

from singa_lite import backend
from singa_lite.backend import Primitive, Shape, Window
from singa_lite.cpu.kernels import (
    convolution,
    copies,
    depthwise,
    products,
    quantized_blocks,
)
from singa_lite.cpu.kernels.epilogues import Epilogue
from singa_lite.cpu.kernels.products.integers import Integers, sums_of
from singa_lite.cpu.lowering.fusion import Fusion
from singa_lite.cpu.lowering.layout import unfolded
from singa_lite.cpu.lowering.passes.quantized import weight_sums
from singa_lite.cpu.runtime.launch import Launch
from singa_lite.cpu.runtime.prepared import prepared
from singa_lite.cpu.runtime.views import View
from singa_lite.ir.value import Value


def _matmul(y: View, a: View, b: View, *zeros: View, then: Epilogue | None = None) -> list[Launch]:
    return products.matmul(a, b, y, then, Integers.current())


def _conv(
    y: View, x: View, w: View, *zeros: View, window: Window, groups: int,
    then: Epilogue | None = None,
) -> list[Launch]:  # fmt: skip
    if depthwise.suits(cast(Shape, w.shape), groups):
        return depthwise.convolve(unfolded(x, window), w, y, window, Integers.current(), then)
    return convolution.forward(unfolded(x, window), w, y, then, Integers.current())


def _weight_sums(y: View, w: View, axes: Shape) -> list[Launch]:
    sums, launches = prepared(sums_of, w, axes=axes)
    return launches + copies.copy(sums, y)


class QuantizedPlanners:
    """Block products of one input, such as a decoder's q, k and v, round it only once.

    With a few rows they share one launch too, since starting the threads takes as long as reading
    a hundred kilobytes. The first of them then stands for all.
    """

    def __init__(self, fusion: Fusion) -> None:
        self._views, self._rounded = fusion.layout.views, quantized_blocks.Rounded()
        self.planners: dict[Primitive, Callable[..., list[Launch] | None]] = {
            backend.integer_matmul: _matmul,
            backend.integer_conv: _conv,
            weight_sums: _weight_sums,
            backend.block_matmul: partial(quantized_blocks.matmul, rounded=self._rounded),
            backend.block_matmul_transposed: quantized_blocks.matmul_transposed,
            backend.dequantize_blocks: quantized_blocks.dequantize,
        }
        alike = defaultdict[Hashable, list[Value]](list)
        for step in fusion.steps:
            if isinstance(step, Value) and _can_join(step, fusion):
                dtypes = [x.dtype for x in step.inputs]
                alike[step.inputs[0], *step.settings.values(), *dtypes].append(step)
        self.joined = {y: group for group in alike.values() if len(group) > 1 for y in group}

    def launches_for_joined(self, product: Value) -> list[Launch]:
        views, group = self._views, self.joined[product]
        if product is not group[0]:
            return []
        wanted = [(views[y], [views[array] for array in y.inputs[1:]]) for y in group]
        launches = quantized_blocks.side_by_side(
            views[product.inputs[0]], wanted, rounded=self._rounded, **product.settings
        )
        return [replace(launch, label=launch.label or "block_matmul") for launch in launches]

    def takes_an_epilogue(self, product: Value) -> bool:
        columns = 1 if product.primitive is backend.integer_conv else product.ndim - 1
        if self._views[product].order[-1:] != (columns,):  # Its vectors run along the columns.
            return False
        if product.primitive in (backend.block_matmul, backend.block_matmul_transposed):
            return product not in self.joined and quantized_blocks.has_kernels(**product.settings)
        if product.primitive is backend.integer_conv:
            groups = product.settings["groups"]
            return groups == 1 or depthwise.suits(product.inputs[1].shape, groups)
        return product.primitive is backend.integer_matmul


def _can_join(value: Value, fusion: Fusion) -> bool:
    if value.primitive is not backend.block_matmul:
        return False
    rows, columns = math.prod(value.shape[:-1]), value.shape[-1]
    has_weights_from_the_start = all(fusion.position[x] < 0 for x in value.inputs[1:])
    return (
        has_weights_from_the_start
        and fusion.layout.views[value].strides[-1] == 1
        and quantized_blocks.multiplies_codes(**value.settings)
        and quantized_blocks.gains_by_joining(rows, columns)
    )
