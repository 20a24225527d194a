"""An ONNX graph as a Model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from onnx_io.files.contents import Contents
from onnx_io.files.conversion import outline
from onnx_io.importing.weights import PRODUCTS, Role
from onnx_io.interpreter.linked import SWITCHED
from onnx_io.interpreter.variants import ImportedGraph, Runner
from onnx_io.protos.flow import Flow
from onnx_io.stored import release, stored_values
from singa_lite import Parameter, Tensor, autograd, layer, model
from singa_lite.backend import NumpyArray
from singa_lite.core.context import as_one_call, context, switched
from singa_lite.core.tracer import untraced


class ImportedModel(model.Model):
    """Runs a file's nodes on our operators. Inputs go by position or by their ONNX names.

    `states` holds the parameters and BatchNorm statistics under the file's names. A layer put in
    `adapters` under a weight's name is called on that weight, and its result used instead.
    """

    def __init__(self, contents: Contents, roles: Mapping[str, Role]) -> None:
        self.runner = Runner(contents.to_ir())
        self.states: dict[str, Tensor] = {}
        self.adapters: dict[str, layer.Layer] = {}
        self.batch_norm_frozen = False
        stored = stored_values(self.runner.model.graph)
        with untraced():
            for name, array in contents.stored().items():
                role = roles.get(name, Role.CONSTANT)
                if role is not Role.CONSTANT and name in self.runner.program.stored:
                    state = (Parameter if role is Role.WEIGHT else Tensor).wrap(array)
                    state.name, state.requires_grad = name, role is Role.WEIGHT
                    self.states[name] = state
                    release(stored[name])

    @property
    def input_names(self) -> list[str]:
        return list(self.runner.inputs.names)

    @property
    def output_names(self) -> list[str]:
        return list(self.runner.program.outputs)

    def members(self) -> Iterator[tuple[str, layer.Layer | Tensor]]:
        yield from self.states.items()
        yield from ((f"adapters.{name}", adapter) for name, adapter in self.adapters.items())

    def adapt(self, value: Any) -> Any:
        """Arrays keep their dtype here, since each input is converted to its own."""
        return Tensor(value) if isinstance(value, np.ndarray | np.generic) else value

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self._outputs_of(self.runner, args, kwargs)
        return outputs[0] if len(outputs) == 1 else outputs

    def inner_values(self, names: Sequence[str], /, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The graph's values `names` for these inputs. Gradients flow through them."""
        wanted = [names] if isinstance(names, str) else list(names)
        with switched(layer=self):
            return dict(zip(wanted, self._outputs_of(self.runner.ending_at(wanted), args, kwargs)))

    def freeze_batch_norm(self, frozen: bool = True) -> Self:
        """Have BatchNorm use its stored statistics, and leave them alone, in training too."""
        self.batch_norm_frozen = frozen
        return self

    def matmul_weights(self) -> dict[str, Tensor]:
        """The matrices among the parameters that feed a MatMul or a Gemm."""
        flow = Flow(outline(self.runner.model))
        return {
            name: state
            for name, state in self.states.items()
            if isinstance(state, Parameter) and state.ndim == 2
            if any(node.op_type in PRODUCTS and i < 2 for node, i in flow.uses(name))
        }

    def current_weights(self) -> dict[str, NumpyArray]:
        """The states as a file would hold them now, with any adapters merged in."""
        weights = self.states | {name: self._merged(name) for name in self.adapters}
        return {name: np.asarray(x.array) for name, x in weights.items()}

    def _outputs_of(
        self, runner: Runner, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        values = runner.inputs.bind(args, kwargs)
        runner = runner.fitting(values, self.states)
        if context.interpreter.exporting:
            values = self.states | {name: self._merged(name) for name in self.adapters} | values
            return ImportedGraph(runner, tuple(values)).apply(*values.values())
        adapted = {name: adapter(self.states[name]) for name, adapter in self.adapters.items()}
        switched_on = {"Dropout"} if self.batch_norm_frozen else SWITCHED
        training, given = frozenset(switched_on if self.training else ()), adapted | values

        def run(*inputs: Any) -> tuple[Any, ...]:
            return runner.run(self.states | dict(zip(given, inputs)), training)

        if not all(isinstance(x, Tensor) for x in given.values()):
            return run(*given.values())
        return as_one_call((runner, training, *given, *self.states.values()), run, *given.values())

    def _merged(self, name: str) -> Tensor:
        """The adapted weight as one tensor, which an export stores under the weight's name."""
        with autograd.no_grad(), untraced():
            merged = Parameter(self.adapters[name](self.states[name]), self.states[name].dtype)
        merged.name = name
        return merged
