"""Writing loops and branches as Scan, Loop and If.

A body is written by making its calls once more while the export records, on stand-ins for the
subgraph's inputs. The nodes that depend on those then move into the subgraph.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_io.builder import Builder
from onnx_io.graphs import values_read
from onnx_io.table import writes
from singa_lite import Tensor
from singa_lite import autograd as ag
from singa_lite.backend import Array
from singa_lite.core.operator import Builtin
from singa_lite.ops.branches import Branch
from singa_lite.ops.loops import Scan, While


@dataclass(frozen=True)
class _StandIn(Builtin):
    """A value like x, or like one of its rows, that no node makes."""

    is_row: bool = False

    def forward(self, x: Array) -> Array:
        if not self.is_row:
            return x
        return np.asarray(np.asarray(x)[0]) if x.shape[0] else np.zeros(x.shape[1:], x.dtype)


@writes(_StandIn)
def _write_stand_in(builder: Builder, op: _StandIn, x: str) -> str:
    dims = builder.dims(x)[1:] if op.is_row else builder.dims(x)
    return builder.declare(builder.names.claim(builder.scoped("input")), builder.dtype(x), dims)


def _graph(builder: Builder, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> ir.Graph:
    """Take the nodes that depend on the stand-ins `inputs` out of the builder."""
    formals, results = ([builder.value(builder.name_of(x)) for x in xs] for xs in (inputs, outputs))
    dependent, inner, outer = set(formals), list[ir.Node](), list[ir.Node]()
    for node in builder.graph_nodes:
        if dependent.isdisjoint(values_read(node)):
            outer.append(node)
        else:
            inner.append(node)
            dependent.update(node.outputs)
    builder.graph_nodes[:] = outer
    # An output has to be made in the subgraph, and by a node of its own.
    copies = [_node(builder, "Identity", [y], 1) for y in results]
    for y, copy in zip(results, copies):
        copy.outputs[0].type, copy.outputs[0].shape = y.type, _fixed_sizes(y)
    for x in formals:
        x.shape = _fixed_sizes(x)
    for y in dependent.difference(formals):
        y.type = y.shape = None  # Runtimes infer these, and would trust a wrong one.
    name = builder.node_names.claim(builder.scoped("body"))
    return ir.Graph(formals, [c.outputs[0] for c in copies], nodes=[*inner, *copies], name=name)


def _fixed_sizes(value: ir.Value) -> ir.Shape:
    return ir.Shape([n if isinstance(n, int) else None for n in value.shape or ()])


def _node(
    builder: Builder,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    count: int,
    **attributes: object,
) -> ir.Node:
    name = builder.node_names.claim(builder.scoped(op_type))
    outputs = [builder.value(builder.names.claim(name)) for _ in range(count)]
    return ir.node(op_type, inputs, attributes, outputs=outputs, name=name)  # type: ignore[arg-type]


def _add(
    builder: Builder, op_type: str, inputs: Sequence[str], count: int, **attributes: object
) -> list[str]:
    values = [builder.value(name) if name else None for name in inputs]
    builder.add(node := _node(builder, op_type, values, count, **attributes))
    return [y.name or "" for y in node.outputs]


def _is_fixed(builder: Builder, x: Tensor) -> bool:
    return None not in builder.sizes(builder.name_of(x))


@writes(Scan)
@ag.no_grad
def write_scan(builder: Builder, op: Scan, *names: str) -> list[str]:
    xs, examples, carried, count = (
        builder.inputs,
        builder.outputs,
        op.carried,
        op.carried + op.scanned,
    )
    olds = [_StandIn()(x) for x in xs[:carried]]
    rows = [_StandIn(is_row=True)(x) for x in xs[carried:count]]
    ys = op.body.forward(*olds, *rows, *xs[count:])
    dims = [builder.dims(builder.name_of(y)) for y in ys]

    # A sum is one more carry, if zeros can be written for it. Otherwise its terms are stacked.
    summed = range(len(ys) - op.summed, len(ys))
    totals = [i for i in summed if _is_fixed(builder, ys[i])]
    stacks = [i for i in range(carried, len(ys)) if i not in totals]
    zeros = [Tensor(np.zeros((), ys[i].dtype)).broadcast_to(ys[i].shape) for i in totals]
    running = [_StandIn()(x) for x in zeros]
    inputs = [*olds, *running, *rows]
    outputs = [
        *ys[:carried],
        *[x + ys[i] for x, i in zip(running, totals)],
        *[ys[i] for i in stacks],
    ]
    given = [*names[:carried], *map(builder.name_of, zeros), *names[carried:count]]
    if op.scanned:
        steps = builder.dims(names[carried])[0]
        attributes = {"scan_input_directions": [1] * op.scanned} if op.reverse else {}
        attributes |= {"scan_output_directions": [1] * len(stacks)} if op.reverse and stacks else {}
        body = _graph(builder, inputs, outputs)
        made = _add(
            builder,
            "Scan",
            given,
            len(outputs),
            body=body,
            num_scan_inputs=op.scanned,
            **attributes,
        )
    else:
        steps = op.length if type(op.length) is int else None
        turn, going_on = (_StandIn()(Tensor(x)) for x in (np.int64(0), True))
        trips = builder.setting(op.length)
        body = _graph(builder, [turn, going_on, *inputs], [going_on, *outputs])
        made = _add(builder, "Loop", [trips, "", *given], len(outputs), body=body)

    results = dict(zip([*range(carried), *totals, *stacks], made))
    for i, name in results.items():
        own = builder.dims(names[i]) if i < carried else dims[i]
        builder.declare(name, examples[i].dtype, [steps, *own] if i in stacks else own)
        if i in stacks and i in summed:
            results[i] = _written(builder, ag.ReduceSum((0,), keepdims=False), name)
        elif i in stacks and op.reverse and not op.scanned:
            results[i] = _written(builder, ag.Slice((-1,), (-(2**63),), (0,), (-1,)), name)
    return [results[i] for i in range(len(ys))]


def _written(builder: Builder, op: ag.Operator, x: str) -> str:
    name = builder.apply(op, x)
    return name if isinstance(name, str) else name[0]


@writes(While)
@ag.no_grad
def write_while(builder: Builder, op: While, *names: str) -> list[str]:
    xs, zero = builder.inputs, Tensor(np.int64(0))
    turn, going_on, *olds, count = (_StandIn()(x) for x in (zero, xs[0], *xs[: op.carried], zero))
    news = op.body.forward(*olds, *xs[op.carried :])
    body = _graph(builder, [turn, going_on, *olds, count], [news[0], *news, count + 1])
    given = [*names[: op.carried], builder.name_of(zero)]
    made = _add(builder, "Loop", ["", names[0], *given], len(given), body=body)
    return [builder.declare(y, builder.dtype(x), builder.dims(x)) for x, y in zip(given, made)]


@writes(Branch)
@ag.no_grad
def write_branch(builder: Builder, op: Branch, holds: str, *names: str) -> list[str]:
    xs, examples, graphs, dims = builder.inputs[1:], builder.outputs, {}, []
    for role, body in ("then_branch", op.then), ("else_branch", op.otherwise):
        stand_ins = [_StandIn()(x) for x in xs]
        ys = body.forward(*stand_ins)
        dims.append([builder.dims(builder.name_of(y)) for y in ys])
        graph = graphs[role] = _graph(builder, stand_ins, ys)
        for stand_in, name in zip(graph.inputs, names):  # A branch reads them from around it.
            stand_in.replace_all_uses_with(builder.value(name))
        graph.inputs.clear()
    made = _add(builder, "If", [holds], len(examples), **graphs)
    return [
        builder.declare(name, y.dtype, [m if m == n else None for m, n in zip(first, second)])
        for name, y, first, second in zip(made, examples, *dims)
    ]
