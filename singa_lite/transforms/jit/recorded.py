"""A compiled call as one node on the eager tape."""

from collections.abc import Sequence
from typing import Any

from singa_lite.autograd import Grads, Operator, Tensor
from singa_lite.backend import Array, NumpyArray, spec_of
from singa_lite.core.backward import Pass
from singa_lite.core.context import switched
from singa_lite.core.operator import call_on_host
from singa_lite.ir.devices import Executable, compile_graph
from singa_lite.ir.trace import Trace
from singa_lite.ir.value import Graph
from singa_lite.transforms.jit.capture import Output


class Recorded(Operator):
    """Part of a trace, with the tape that was recorded along with it.

    Its gradient is one more of these, made by walking that tape under the same trace. The forward
    values are computed again there, so a call that is never differentiated stores none of them.
    """

    traceable = True
    materializes_gradients = False
    keeps = ("xs",)

    def __init__(self, trace: Trace, inputs: list[Output], outputs: list[Output]) -> None:
        self.trace, self.inputs, self.outputs = trace, inputs, outputs
        self.non_differentiable = tuple(i for i, y in enumerate(outputs) if y.edge is None)  # type: ignore[misc]
        self._plan: Executable | None = None
        self._gradients: dict[object, tuple[Recorded, list[bool]]] = {}

    def compute(self, arrays: Sequence[Array | None]) -> list[Array]:
        return call_on_host(self._run, arrays)

    def _run(self, *arrays: NumpyArray) -> Sequence[Array]:
        if self._plan is None:
            graph = Graph([x.value for x in self.inputs], [y.value for y in self.outputs], {}, [])
            self._plan = compile_graph(graph, arrays)
        return self._plan.run(arrays)

    def backward(self, dy: Any, y: Any, *xs: Tensor) -> Grads:
        dys = dy if isinstance(dy, tuple) else (dy,)
        key = tuple(g is not None for g in dys), tuple(x.requires_grad for x in xs)
        if key not in self._gradients:
            self._gradients[key] = self._differentiate(*key)
        gradient, reached = self._gradients[key]
        results = iter(gradient.apply(*xs, *[g for g in dys if g is not None]))
        return [next(results) if found else None for found in reached]

    def _differentiate(
        self, seeded: Sequence[bool], wanted: Sequence[bool]
    ) -> tuple["Recorded", list[bool]]:
        trace = self.trace
        with trace.recording(), switched(apply=None, exported_shape=None):
            seeds = []
            for (value, edge), given in zip(self.outputs, seeded):
                if given and edge:
                    seeds.append((edge, Tensor.wrap(trace.input(spec_of(value)))))
                    seeds[-1][1].requires_grad = True
            edges = [x.edge if want else None for x, want in zip(self.inputs, wanted)]
            boundary = {x.edge for x in self.inputs if x.edge}
            found = dict(Pass(seeds, True, True, {*filter(None, edges)}, boundary=boundary))
            gradients = [edge and found.pop(edge, None) for edge in edges]
            outputs = [Output(trace.lift(g.array), g.edge) for g in gradients if g is not None]
            inputs = self.inputs + [Output(trace.lift(seed.array), seed.edge) for _, seed in seeds]
        return Recorded(trace, inputs, outputs), [g is not None for g in gradients]

    def __repr__(self) -> str:
        return "a compiled function"
