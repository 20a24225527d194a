"""Derivatives of a function at a point, with the arguments and results of PyTorch's.

`inputs` is a Tensor or an array, or a tuple of them, and need not require gradients. The results
are nested as the function's inputs and outputs are. Where there is no dependence they hold zeros.
With `create_graph`, they can be differentiated again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from singa_lite.backend import hint
from singa_lite.core.backward import grad
from singa_lite.core.context import context, switched
from singa_lite.core.gradient_flow import identity
from singa_lite.core.tape import Call, Node, nodes_behind
from singa_lite.core.tensor import Tensor, as_tensor
from singa_lite.errors import ShapeError
from singa_lite.ops.shapes import cat, stack
from singa_lite.transforms.vmap import vmap

__all__ = ["hessian", "jacobian", "jvp", "vjp"]

Function = Callable[..., Any]
_MOST_ELEMENTS = 1 << 24
"""A Jacobian is found in parts, so that no gradient on the way has more elements than this."""


@switched(recording=True)
def vjp(function: Function, inputs: Any, v: Any = None, create_graph: bool = False) -> Any:
    """`(outputs, v @ Jacobian)`. `v` is shaped like the outputs, the product like the inputs."""
    xs, result = _evaluate(function, inputs, create_graph)
    ys = _listed(result)
    products = pull_back(ys, xs, _vectors(v, ys), create_graph)
    return _nested(result, ys, create_graph), _nested(inputs, products, create_graph)


@switched(recording=True)
def jvp(function: Function, inputs: Any, v: Any = None, create_graph: bool = False) -> Any:
    """`(outputs, Jacobian @ v)`. `v` is shaped like the inputs, the product like the outputs."""
    xs, result = _evaluate(function, inputs, create_graph)
    ys = _listed(result)
    # u @ Jacobian is linear in u, so its own gradient along v is Jacobian @ v.
    us = [Tensor(_zeros(y), requires_grad=y.requires_grad) for y in ys]
    products = pull_back(pull_back(ys, xs, us, True), us, _vectors(v, xs), create_graph)
    return _nested(result, ys, create_graph), _nested(result, products, create_graph)


@switched(recording=True)
def jacobian(function: Function, inputs: Any, create_graph: bool = False) -> Any:
    """`result[i][j]` is d output i / d input j, of shape (*output.shape, *input.shape)."""
    xs, result = _evaluate(function, inputs, create_graph)

    def blocks(y: Tensor) -> Any:
        stacked = _rows(y, xs, create_graph)
        shaped = [block.reshape((*y.shape, *x.shape)) for block, x in zip(stacked, xs)]
        return _nested(inputs, shaped, create_graph)

    return tuple(map(blocks, result)) if isinstance(result, tuple) else blocks(result)


def _rows(y: Tensor, xs: Sequence[Tensor], create_graph: bool) -> list[Tensor]:
    """For each x, the gradients of y's elements, stacked."""

    def row(seed: Tensor) -> list[Tensor]:
        return pull_back([y], xs, [seed], create_graph)

    def units(start: int, count: int) -> Tensor:
        return Tensor.wrap(np.eye(count, size, start, y.dtype).reshape(count, *y.shape))

    if not (size := int(y.size)):
        return [_zeros(x, 0) for x in xs]
    step = _rows_at_once(y, xs)
    if step == 1:
        rows = [row(units(start, 1)[0]) for start in range(size)]
        return [*map(stack, zip(*rows))]
    parts = [vmap(row)(units(start, min(step, size - start))) for start in range(0, size, step)]
    return parts[0] if len(parts) == 1 else [*map(cat, zip(*parts))]


def _rows_at_once(y: Tensor, xs: Sequence[Tensor]) -> int:
    """How many backward passes to map together."""
    nodes = nodes_behind([y.edge], stop={x.edge for x in xs})
    if context.interpreter.exporting or not all(map(_can_be_mapped, nodes)):
        return 1
    if any(x.node and x.node.hooks for x in xs):
        return 1
    outputs = [z for node in nodes if isinstance(node, Call) for z in node.outputs if z is not None]
    largest = max(hint(z.size) for z in (y, *xs, *outputs))
    return max(1, _MOST_ELEMENTS // largest) if y.size > 1 else 1


def _can_be_mapped(node: Node) -> bool:
    """A user's hook or rule may do anything with each row. A finished plan takes one at a time."""
    is_built_in = not isinstance(node, Call) or node.op.cached
    return is_built_in and not node.hooks and node.run in (None, context.interpreter.tracer)


def hessian(function: Function, inputs: Any, create_graph: bool = False) -> Any:
    """For a function with one element, `result[i][j]` has shape (*input i, *input j)."""

    def gradient(*xs: Tensor) -> Any:
        y = function(*xs)
        if not isinstance(y, Tensor) or y.size != 1:
            raise ShapeError("hessian needs a function that gives one Tensor with one element.")
        return _nested(inputs, pull_back([y], xs, _vectors(None, [y]), True), True)

    return jacobian(gradient, inputs, create_graph)


def pull_back(
    ys: Sequence[Tensor],
    xs: Sequence[Tensor],
    seeds: Sequence[Any],
    create_graph: bool,
    retain_graph: bool = True,
) -> list[Tensor]:
    """`grad`, with zeros for an x that no gradient reaches."""
    live = [(y, seed) for y, seed in zip(ys, seeds) if y.requires_grad]
    wanted = [x for x in xs if x.requires_grad]
    roots, given = [y for y, _ in live], [seed for _, seed in live]
    found = dict(zip(wanted, grad(roots, wanted, given, retain_graph, create_graph, True)))
    return [_zeros(x) if found.get(x) is None else found[x] for x in xs]


def _evaluate(function: Function, inputs: Any, create_graph: bool) -> tuple[list[Tensor], Any]:
    """Each input gets a tensor of its own, so that one given twice counts as two."""
    xs = [
        identity(x) if create_graph and x.requires_grad else Tensor(x, requires_grad=True)
        for x in _listed(inputs)
    ]
    result = function(*xs)
    return xs, tuple(result) if isinstance(result, list) else result


def _listed(values: Any) -> list[Tensor]:
    several = isinstance(values, tuple) or (
        isinstance(values, list) and any(isinstance(value, Tensor) for value in values)
    )
    return [as_tensor(value) for value in values] if several else [as_tensor(values)]


def _nested(like: Any, tensors: Sequence[Tensor], create_graph: bool) -> Any:
    results = tuple(tensors if create_graph else map(Tensor, tensors))
    return results if isinstance(like, tuple) or len(results) > 1 else results[0]


def _vectors(v: Any, like: Sequence[Tensor]) -> list[Tensor]:
    if v is None and any(x.size != 1 for x in like):
        raise ShapeError("`v` can be left out only for tensors with one element.")
    vectors = [_zeros(x) + 1 for x in like] if v is None else _listed(v)
    if (got := [x.shape for x in vectors]) != (wanted := [x.shape for x in like]):
        raise ShapeError(f"`v` needs the shapes {wanted}, but got {got}.")
    return vectors


def _zeros(like: Tensor, *leading: int) -> Tensor:
    return Tensor.wrap(np.zeros((*leading, *like.held.shape), like.dtype))
