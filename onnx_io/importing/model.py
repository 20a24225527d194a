"""An ONNX graph as a Model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnx_io.graphs import Data, names_of
from onnx_io.importing.checkpoints import Reconciled, match_checkpoint, with_constants_adapted
from onnx_io.importing.copies import Tie
from onnx_io.importing.decoders import ImportedDecoder, laid_out_for_tokens
from onnx_io.importing.flow import Flow
from onnx_io.importing.quantizing import GraphPart, Receiver
from onnx_io.importing.readers import past_names
from onnx_io.importing.repeats import RepeatedCalls
from onnx_io.importing.roles import Role
from onnx_io.importing.saved_graphs import Lineage
from onnx_io.importing.variants import GraphVariants, ImportedGraph
from onnx_io.importing.weights import Weights
from onnx_io.interpreter.linked import SWITCHED, resting
from onnx_io.rewrites.dequantizing import dequantize
from onnx_io.rewrites.low_rank import Factors
from onnx_io.stored import array_of, release, set_array, stored_values, tensor_of
from singa_lite import Parameter, Tensor, autograd, layer, model
from singa_lite.backend import NumpyArray
from singa_lite.core.context import as_one_call, context, switched
from singa_lite.core.revision import revision
from singa_lite.core.tracer import untraced
from singa_lite.dtypes import is_float
from singa_lite.errors import CheckpointError
from singa_lite.layer import first_call
from singa_lite.layer.weight_list import WeightForm, WeightOwner
from singa_lite.ops.probabilities import mark_as_probabilities
from singa_lite.training.modes import graph_mode_allowed
from singa_lite.training.summary import Remark


class ImportedModel(model.Model, WeightOwner, ImportedDecoder):
    """Runs a file's nodes on our operators. Inputs go by position or by their ONNX names.

    `states` holds the parameters and BatchNorm statistics under the file's names. A layer put in
    `adapters` under a weight's name is called on that weight, and its result used instead.
    """

    def __init__(self, source: ir.Model, weights: Weights) -> None:
        self.states: dict[str, Tensor] = {}
        self.batch_norm_frozen = False
        self._resting: frozenset[str] = frozenset()
        self._repeats: RepeatedCalls | None = RepeatedCalls()
        self._adapters: dict[str, layer.Layer] = {}
        stored = stored_values(source.graph)
        self._first_values = {name: array_of(stored[name]) for name in weights.newcomers}
        self._probe: tuple[Collection[str], Receiver] | None = None
        self._take_graph(source, weights, weights.ties)
        self._lineage = Lineage.of(source)

    def _take_graph(self, source: ir.Model, weights: Weights, tied: Collection[str]) -> None:
        """Run `source` from now on. Its weights move into `states`, unless they are there."""
        self.runner = GraphVariants(source)
        self._weights = weights = weights.limited_to(self.runner.interpreter.stored)
        self._copies = {name: tie for name, tie in weights.ties.items() if name in tied}
        self._softmax_outputs = [i for i, y in enumerate(source.graph.outputs) if _is_softmax(y)]
        stored = stored_values(source.graph)
        self._dtypes = {name: tensor_of(stored[name]).dtype.numpy() for name in weights.decisions}
        self._first_values = {n: x for n, x in self._first_values.items() if n in weights.newcomers}
        for name, (role, _) in weights.decisions.items():
            tie = self._copies.get(name)
            if tie is not None and tie.repeated_axes:
                # The graph keeps these values, which show a batch that all its samples get alike.
                if tie.original not in self.states:
                    self._add_state(tie.original, tie.first_of(array_of(stored[name])), trains=True)
            elif role is not Role.CONSTANT:
                if tie is None and name not in self.states:
                    array = array_of(stored[name])
                    if past_names(self.runner) and (form := weights.forms.get(name)):
                        array = laid_out_for_tokens(array, form)
                    self._add_state(name, array, trains=role is Role.WEIGHT)
                release(stored[name])

    def graph_with_weights(self) -> ir.Model:
        """A copy of the graph that holds the present values of its weights."""
        source = self.runner.model.clone()
        stored = stored_values(source.graph)
        with autograd.no_grad():
            for name, tensor in self._in_file_dtypes().items():
                set_array(stored[name], np.asarray(tensor.array))
        return source

    def replace_graph(self, source: ir.Model, changed: Collection[str] = ()) -> None:
        """Run an edited `graph_with_weights`, in which weights are quantized or dequantized.

        A weight keeps its name, and so its adapter. One that becomes a parameter is frozen. Those
        that stay parameters keep their values, unless they are among the `changed`.
        """
        first_call.restore_on_failure(self)
        stored = stored_values(source.graph)
        for name in self.states.keys() & stored.keys() & set(changed):
            if is_float((values := array_of(stored[name])).dtype):
                self.states[name].set_value(values)
        weights, before = self._weights.after_rewrite(source), self._with_copies()
        gone = self._dtypes.keys() - weights.decisions.keys()
        # In a checkpoint's graph, a matrix that has been through 4 bits may lie transposed.
        shapes = {name: tensor_of(value).shape.numpy() for name, value in stored.items()}
        gone |= {name for name, x in self.states.items() if shapes.get(name, x.shape) != x.shape}
        self.states = {name: x for name, x in self.states.items() if name not in gone}
        known, old_forms = set(self.states), self._weights.forms
        self._take_graph(source, weights, self._copies)
        for name in self.states.keys() - known:
            self.states[name].requires_grad = name in before and before[name].requires_grad
        self._lineage = self._lineage.after_rewrite(source)
        self._repeats = self._repeats and RepeatedCalls()  # Its plans hold the old weights.
        for name, adapter in self.adapters.items():
            old, new = old_forms.get(name), weights.forms.get(name)
            is_turned = old and new and old.inputs_first != new.inputs_first
            if is_turned and isinstance(adapter, layer.LowRank):
                adapter.transpose()
        revision.advance()

    def part_to_quantize(self) -> GraphPart:
        return GraphPart(self, self._copies)

    def saved_graph(self) -> dict[str, NumpyArray]:
        """For a checkpoint, what a fresh import would need to get this graph. Usually nothing."""
        return self._lineage.as_arrays(self.runner.model)

    def restore_graph(
        self, saved: Mapping[str, NumpyArray], states: Mapping[str, NumpyArray]
    ) -> None:
        """Take on a checkpoint's `saved_graph`. Its `states` are still to be set."""
        own = self.saved_graph()
        if own and not saved:
            raise CheckpointError("it holds the file's own weights, and the model's are rewritten")
        if own.keys() != saved.keys() or not all(np.array_equal(own[k], saved[k]) for k in own):
            self.replace_graph(self._lineage.graph_in(saved, states, self.graph_with_weights()))

    @contextmanager
    def probed(self, names: Collection[str], receive: Receiver) -> Iterator[None]:
        """Meanwhile, each call hands `receive` the graph's values of these names."""
        self._probe = names, receive
        try:
            with graph_mode_allowed(False):
                yield
        finally:
            self._probe = None

    def _add_state(self, name: str, array: NumpyArray, trains: bool) -> Tensor:
        with untraced():
            array = array.astype(np.float32) if array.dtype == np.float16 else array
            state = self.states[name] = (Parameter if trains else Tensor).wrap(array)
        state.name, state.requires_grad = name, trains
        revision.advance()
        return state

    @property
    def input_names(self) -> list[str]:
        return list(self.runner.inputs.names)

    @property
    def output_names(self) -> list[str]:
        return list(self.runner.interpreter.outputs)

    @property  # type: ignore[override]
    def adapters(self) -> dict[str, layer.Layer]:
        return self._adapters

    @adapters.setter
    def adapters(self, adapters: dict[str, layer.Layer]) -> None:
        """An adapted weight parts from those that it is tied to, since merging changes it alone."""
        for name, tie in list(self._copies.items()):
            if name in adapters or tie.original in adapters:
                original = self.states[tie.original]
                copy = self._add_state(name, tie.copy_of(original.detach()).numpy(), trains=True)
                copy.requires_grad = original.requires_grad
                del self._copies[name]
        self._adapters = adapters

    def members(self) -> Iterator[tuple[str, layer.Layer | Tensor]]:
        yield from self.states.items()
        yield from ((f"adapters.{name}", adapter) for name, adapter in self.adapters.items())

    def aliases(self) -> dict[str, list[str]]:
        """The other names that patterns know a weight by: its path, and its tied copies."""
        paths = {name: self._weights.paths.get(name, []) for name in self._quantized()}
        return self._weights.aliases(self._copies) | paths

    def remarks(self) -> list[Remark]:
        """For each of the file's float tensors, why it trains or does not."""
        return self._weights.remarks(self.runner.model, self._copies)

    def adapt(self, value: Any) -> Any:
        """Arrays keep their dtype here, since each input is converted to its own."""
        return Tensor(value) if isinstance(value, np.ndarray | np.generic) else value

    def forward(self, /, *args: object, **kwargs: object) -> Any:
        if self._probe is None:
            outputs = self._outputs_of(self.runner, args, kwargs)
        else:
            names, receive = self._probe
            values = self.inner_values(
                [*dict.fromkeys([*self.output_names, *names])], *args, **kwargs
            )
            receive(values)
            outputs = tuple(values[name] for name in self.output_names)
        self._mark_probabilities(outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _mark_probabilities(self, outputs: Sequence[Data]) -> None:
        for position in self._softmax_outputs:
            if isinstance(y := outputs[position], Tensor):
                mark_as_probabilities(y)

    def inner_values(
        self, names: Sequence[str], /, *args: object, **kwargs: object
    ) -> dict[str, Any]:
        """The graph's values `names` for these inputs. Gradients flow through them."""
        wanted = [names] if isinstance(names, str) else list(names)
        with switched(layer=self):
            return dict(zip(wanted, self._outputs_of(self.runner.ending_at(wanted), args, kwargs)))

    def graph(self, mode: bool = True, sequential: bool = False) -> None:
        """Switch graph mode on or off. Off, even calls that repeat stay in eager mode."""
        super().graph(mode, sequential)
        self._repeats = RepeatedCalls() if mode else None

    def freeze_batch_norm(self, frozen: bool = True) -> Self:
        """Have BatchNorm use its stored statistics, and leave them alone, in training too."""
        self.batch_norm_frozen = frozen
        return self

    @contextmanager
    def resting_if_frozen(self) -> Iterator[None]:
        """For `fit`: each BatchNorm whose weights are all frozen stays as in eval mode."""
        states, means = self._with_copies(), []
        for node in self.runner.model.graph.all_nodes():
            if node.op_type == "BatchNormalization" and len(names := names_of(node.inputs)) == 5:
                weights = [states[name] for name in names[1:3] if name in states]
                if weights and not any(weight.requires_grad for weight in weights):
                    means.append(names[3])
        before, self._resting = self._resting, frozenset(map(resting, means))
        try:
            yield
        finally:
            self._resting = before

    def layer_weights(self) -> dict[str, WeightForm]:
        """The parameters, tied copies and quantized tensors that the graph applies as a layer's."""
        return {
            name: form
            for name, form in self._weights.forms.items()
            if form.quantized
            or name in self._copies
            or isinstance(self.states.get(name), Parameter)
        }

    def matmul_weights(self) -> dict[str, Tensor]:
        """The parameters, and their tied copies, that are matrices and feed a MatMul or a Gemm."""
        matrices = {name for name, form in self.layer_weights().items() if form.kind == "matrix"}
        return {name: weight for name, weight in self._with_copies().items() if name in matrices}

    def merge_adapters(self) -> None:
        if quantized := self._quantized() & self.adapters.keys():
            dequantize(source := self.graph_with_weights(), only=quantized)
            self.replace_graph(source, changed=quantized)
        with autograd.no_grad(), untraced():
            for name, adapter in self.adapters.items():
                self.states[name].data = adapter(self.states[name])
        self.adapters = {}

    def _quantized(self) -> set[str]:
        return {name for name, form in self._weights.forms.items() if form.quantized}

    def fixed_values(self) -> dict[str, NumpyArray]:
        """The quantized weights and the scales, which belong to the graph and so are no states."""
        if not (quantized := self._quantized()):
            return {}
        stored, scales = stored_values(self.runner.model.graph), Flow(self.runner.model).scales
        names = quantized | {name for name, value in stored.items() if value in scales}
        names -= self.states.keys() | self._copies.keys()
        return {name: array_of(stored[name]) for name in names}

    def graph_to_export(self, inputs: Mapping[str, Data] | None) -> GraphVariants:
        """The graph that `stored_tensors` belong to, with LoRA's nodes for quantized weights.

        `inputs` may free a fixed batch size.
        """
        graph = self.runner if inputs is None else self.runner.fitting(inputs, self._in_file_dtypes)
        return graph.with_factors(self._corrections(self._quantized()))

    def stored_tensors(self) -> dict[str, Tensor]:
        """What stands for the file's weights and statistics now, with any adapters merged in.

        The adapter of a quantized weight cannot be merged, so its factors are listed.
        """
        tensors, quantized = self._in_file_dtypes(), self._quantized()
        floats = tensors.keys() - quantized
        merged = {
            name: self._as_stored(name, merge=True) for name in self.adapters if name in floats
        }
        return tensors | merged | self._factors(quantized)

    def _in_file_dtypes(self) -> dict[str, Tensor]:
        return {
            name: tensor if tensor.dtype == self._dtypes[name] else self._as_stored(name)
            for name, tensor in self._with_copies().items()
        }

    def _low_ranks(self, names: Collection[str]) -> dict[str, layer.LowRank]:
        adapters = self.adapters.items()
        return {name: x for name, x in adapters if name in names and type(x) is layer.LowRank}

    def _factor_names(self, weight: str) -> tuple[str, str]:
        """A file that was saved with LoRA's nodes has such names already."""
        stem = f"{weight}.lora"
        while f"{stem}_A" in self._dtypes or f"{stem}_A" in self._weights.forms:
            stem += "_next"
        return f"{stem}_A", f"{stem}_B"

    def _corrections(self, names: Collection[str]) -> dict[str, Factors]:
        return {
            name: Factors(
                self._factor_names(name), (x.A.shape, x.B.shape), x.A.dtype, x.scale, x.dropout
            )
            for name, x in self._low_ranks(names).items()
        }

    def _factors(self, names: Collection[str]) -> dict[str, Tensor]:
        return {
            key: factor
            for name, adapter in self._low_ranks(names).items()
            for key, factor in zip(self._factor_names(name), (adapter.A, adapter.B))
        }

    def current_weights(self) -> dict[str, NumpyArray]:
        """`stored_tensors`, as the arrays that a file would hold."""
        with autograd.no_grad():
            return {name: np.asarray(x.array) for name, x in self.stored_tensors().items()}

    def reconcile(self, saved: Mapping[str, NumpyArray], version: int) -> Reconciled:
        """Take on the states of a checkpoint in which other tensors trained. See `load_states`."""
        if context.journal is not None:
            undo = partial(self._go_back_to, dict(self.states), dict(self._copies))
            context.journal.on_undo((id(self), "states"), undo)
        if version == 1 and self.adapters:
            saved = with_constants_adapted(saved, self._weights, next(iter(self.adapters.values())))
        match = match_checkpoint(
            saved,
            version,
            self.runner.model,
            self._weights,
            self.states,
            self._copies,
            self._first_values,
        )
        added = {}
        for name in match.parted:
            tie = self._copies.pop(name)
            original = (
                self.states.pop(tie.original) if tie.repeated_axes else self.states[tie.original]
            )
            copy = self._add_state(name, np.zeros(tie.shape, original.dtype), trains=True)
            copy.requires_grad, added[copy] = original.requires_grad, original
        for name in match.changed_constants:
            self._add_state(name, match.weights[name].astype(self._dtypes[name]), trains=False)
        trained = {name for name, member in self.walk() if isinstance(member, Parameter)}
        saved_as = {name: old for name, old in match.saved_as.items() if name in trained}
        return Reconciled(match.weights, saved_as, added)

    def _go_back_to(self, states: dict[str, Tensor], copies: dict[str, Tie]) -> None:
        self.states, self._copies = states, copies
        revision.advance()

    def _with_copies(self) -> dict[str, Tensor]:
        """The states that the graph reads, and the copies that follow from them."""
        copies = {
            name: tie.copy_of(self.states[tie.original]) for name, tie in self._copies.items()
        }
        return {name: x for name, x in self.states.items() if name in self._dtypes} | copies

    def _as_read(self) -> dict[str, Tensor]:
        """`_with_copies`. A plan that takes no gradient reads matrices in a file's float16, which
        it makes once, and which memory delivers in half the time."""
        states = self._with_copies()
        if context.recording or context.interpreter.tracer is None:
            return states
        halves = [name for name in self._weights.forms if self._dtypes.get(name) == np.float16]
        return states | {
            name: states[name].astype(np.float16).astype(states[name].dtype)
            for name in halves
            if name in states
        }

    def _as_stored(self, name: str, merge: bool = False) -> Tensor:
        """A tensor of its own in the file's dtype, which an export stores under `name`."""
        tie = self._copies.get(name)
        state = self.states[name if tie is None else tie.original]
        with autograd.no_grad(), untraced():
            value = state if tie is None else tie.copy_of(state)
            value = self.adapters[name](value) if merge else value
            trains = state.requires_grad or merge
            result = Parameter(value, self._dtypes[name], requires_grad=trains)
        result.name = name
        return result

    def _outputs_of(
        self, declared: GraphVariants, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Data, ...]:
        inputs = declared.inputs.bind(args, kwargs)
        declared = declared.fitting(inputs, self._in_file_dtypes)
        if context.interpreter.exporting:
            declared = declared.with_factors(self._corrections(self._quantized()))
            values: dict[str, Any] = {**self.stored_tensors(), **inputs}
            return ImportedGraph(declared, tuple(values)).apply(*values.values())
        graph = declared.in_float32() if self.states or self.adapters else declared
        corrected = graph.with_factors(self._corrections(self.adapters))
        outputs = self._run(corrected, self._adapted_whole(corrected.factored) | inputs)
        if graph is declared:
            return outputs
        return tuple(map(_narrowed, outputs, declared.model.graph.outputs))

    def _adapted_whole(self, factored: Collection[str]) -> dict[str, Tensor]:
        """The weights with an adapter of the user's own, or that the graph reads by a detour."""
        adapters = {name: x for name, x in self.adapters.items() if name not in factored}
        weights = self._with_copies() if adapters else {}
        return {name: x(weights[name]) for name, x in adapters.items() if name in weights}

    def _run(self, graph: GraphVariants, given: Mapping[str, Any]) -> tuple[Data, ...]:
        switched_on = {"Dropout"} if self.batch_norm_frozen else SWITCHED
        training = self._resting.union(switched_on) if self.training else frozenset[str]()
        factors = self._factors(graph.factored)

        def run(*values: Data) -> tuple[Data, ...]:
            return graph.run(self._as_read() | factors | dict(zip(given, values)), training)

        if not all(isinstance(x, Tensor) for x in given.values()):
            return run(*given.values())
        call = as_one_call if self.training or self._repeats is None else self._repeats
        key = graph, training, *given, *self.states.values(), *factors.values()
        return call(key, run, *given.values())


def _narrowed(output: Data, declared: ir.Value) -> Data:
    """Back to float16, unless a gradient is to come this way, which float16 could not hold."""
    if isinstance(output, list):
        return [_narrowed(item, declared) for item in output]
    is_half = (
        isinstance(declared.type, ir.TensorType | ir.SequenceType)
        and declared.dtype == ir.DataType.FLOAT16
    )
    if is_half and isinstance(output, Tensor) and not output.requires_grad:
        return output.astype(np.float16)
    return output


def _is_softmax(value: ir.Value | None) -> bool:
    passing = "Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"
    while value is not None and (node := value.producer()) is not None:
        if node.op_type not in passing or not node.inputs:
            return node.op_type == "Softmax"
        value = node.inputs[0]
    return False
