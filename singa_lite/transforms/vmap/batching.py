"""Computing a graph that was traced for one sample on a whole batch."""

from collections.abc import Callable, Sequence

from singa_lite import backend
from singa_lite.backend import Array, Spec, spec_of
from singa_lite.backend.sizes import recorded_by
from singa_lite.core.context import switched
from singa_lite.core.tracer import Tracer
from singa_lite.ir import control
from singa_lite.ir.value import CONSTANT, Graph, Value, ancestors
from singa_lite.transforms.vmap.primitive_rules import Operand, moved, rule_for

OnArrays = Callable[[Sequence[Array]], Sequence[Array]]


def for_each_sample(function: OnArrays, xs: Sequence[Operand]) -> list[Array]:
    """The results of a function of primitives, each stacked over the samples."""
    size = next(x.array.shape[0] for x in xs if x.is_mapped)
    return _batched(_traced(function, [*map(_sample_spec, xs)]), size, xs)


def _traced(function: OnArrays, specs: Sequence[Spec], carried: int = 0) -> Graph:
    """The first `carried` results update the first inputs."""
    with Tracer() as tracer, recorded_by(tracer.trace.record), switched(observers=()):
        inputs = [*map(tracer.trace.input, specs)]
        results = [*map(tracer.trace.lift, function(inputs))]
    updates = dict(zip(inputs[:carried], results))
    return Graph(inputs, results[carried:], updates, [*tracer.effects])


def _sample_spec(x: Operand) -> Spec:
    return Spec(x.shape, x.array.dtype)


def _batched(graph: Graph, size: int, xs: Sequence[Operand]) -> list[Array]:
    """The updates and then the outputs, stacked. What the samples share is computed once."""
    known = dict(zip(graph.inputs, xs))
    results_of: dict[Value, list[Array]] = {}
    for y in ancestors([*graph.ends(), *graph.effects], stop=known.__contains__):
        if y.primitive is CONSTANT:
            known[y] = Operand(y.settings["array"], False)
            continue
        if y.primitive is control.RESULT and y.inputs[0] in results_of:
            known[y] = Operand(results_of[y.inputs[0]][y.settings["position"]], True)
            continue
        operands = [known[x] for x in y.inputs]
        if not any(x.is_mapped for x in operands):
            known[y] = Operand(y.primitive(*[x.array for x in operands], **y.settings), False)
        elif y.primitive in control.BRANCHES:
            results_of[y] = _branch(y, size, *operands)
        elif y.primitive in control.LOOPS:
            results_of[y] = (_while if y.settings["length"] is None else _scan)(y, size, operands)
        else:
            rule = rule_for(y.primitive)
            stacked = None if rule is None else rule(y, size, *operands)
            known[y] = Operand(_in_turn(y, size, operands) if stacked is None else stacked, True)
    return [known[y].stacked(size) for y in (*graph.updates.values(), *graph.outputs)]


def _in_turn(y: Value, size: int, xs: Sequence[Operand]) -> Array:
    """A loop over the samples, inside the plan. It serves any primitive."""
    order = sorted(range(len(xs)), key=lambda i: not xs[i].is_mapped)

    def step(arrays: Sequence[Array]) -> list[Array]:
        return [y.primitive(*[arrays[order.index(i)] for i in range(len(xs))], **y.settings)]

    body = _traced(step, [_sample_spec(xs[i]) for i in order])
    scanned = sum(x.is_mapped for x in xs)
    return control.loop(body, [xs[i].array for i in order], scanned, size)[0]


def _on_batches(graph: Graph, size: int, like: Sequence[Operand]) -> OnArrays:
    return lambda arrays: _batched(
        graph, size, [Operand(array, x.is_mapped) for array, x in zip(arrays, like)]
    )


def _chosen(holds: Array, then: Sequence[Array], otherwise: Sequence[Array]) -> list[Array]:
    """For each sample, one set of results or the other."""
    condition = Operand(holds, True)
    return [backend.where(condition.aligned(a.ndim - 1), a, b) for a, b in zip(then, otherwise)]


def _branch(y: Value, size: int, holds: Operand, *xs: Operand) -> list[Array]:
    """If the samples may disagree, both sides are computed."""
    arrays = [x.array for x in xs]
    then, otherwise = (_on_batches(y.settings[k].graph, size, xs) for k in ("then", "otherwise"))
    if holds.is_mapped:
        return _chosen(holds.array, then(arrays), otherwise(arrays))
    specs = [*map(spec_of, arrays)]
    return control.branch(holds.array, _traced(then, specs), _traced(otherwise, specs), arrays)


def _with_mapped_carries(body: Graph, size: int, xs: Sequence[Operand]) -> list[Operand]:
    """A carry that the samples share at first may differ after a step."""
    carried = len(body.updates)
    return [*[Operand(x.stacked(size), True) for x in xs[:carried]], *xs[carried:]]


def _scan(y: Value, size: int, xs: Sequence[Operand]) -> list[Array]:
    """Each step works on all the samples, so the steps' axis goes before theirs."""
    body, scanned = y.settings["body"].graph, y.settings["scanned"]
    xs, carried = _with_mapped_carries(body, size, xs), len(body.updates)
    arrays, specs = [x.array for x in xs], [spec_of(x.array) for x in xs]
    for i in range(carried, carried + scanned):
        arrays[i] = moved(arrays[i], 0, 1) if xs[i].is_mapped else arrays[i]
        specs[i] = Spec(arrays[i].shape[1:], arrays[i].dtype)
    step = _traced(_on_batches(body, size, xs), specs, carried)
    results = control.loop(step, arrays, scanned, y.settings["length"], y.settings["reverse"])
    return [*results[:carried], *[moved(stack, 1, 0) for stack in results[carried:]]]


def _while(y: Value, size: int, xs: Sequence[Operand]) -> list[Array]:
    """It goes on while any sample does. Those that have finished keep their carries."""
    body = y.settings["body"].graph
    xs = _with_mapped_carries(body, size, xs)
    one_step = _on_batches(body, size, xs)

    def after_any(arrays: Sequence[Array]) -> list[Array]:
        return [backend.reshape(backend.max(arrays[0], axes=(0,)), shape=()), *arrays]

    def step(arrays: Sequence[Array]) -> list[Array]:
        return after_any(_chosen(arrays[1], one_step(arrays[1:]), arrays[1:]))

    arrays = after_any([x.array for x in xs])
    return control.loop(_traced(step, [*map(spec_of, arrays)], 1 + len(body.updates)), arrays)[1:]
