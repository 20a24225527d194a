"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import TYPE_CHECKING

from onnx_io.table import Node, reads, writes
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag
from singa_lite.ops.recurrent import Recurrence

if TYPE_CHECKING:
    from onnx_io.builder import Builder


@reads("RNN", "GRU", "LSTM")
def read_recurrence(node: Node, *given: Tensor | None) -> Sequence[Tensor]:
    operator: type[Recurrence] = getattr(ag, node.op_type)
    op = operator(**{field.name: node[field.name] for field in fields(operator)})
    if not node["layout"]:
        return op.apply(*given)
    batch_first = (0, 5, 6)  # The sequence and the initial states.
    inputs = [
        x.swapaxes(0, 1) if x is not None and i in batch_first else x for i, x in enumerate(given)
    ]
    ys, *finals = op.apply(*inputs)
    return ys.transpose(2, 0, 1, 3), *[state.swapaxes(0, 1) for state in finals]


@writes(ag.RNN, ag.GRU, ag.LSTM)
def write_recurrence(builder: Builder, op: Recurrence, *given: str) -> Sequence[str]:
    inputs = list(given)
    if any(inputs[4:5]):
        inputs[4] = builder.name_of(builder.inputs[4].astype(dtypes.int32))
    attributes = {**asdict(op), "hidden_size": builder.inputs[2].held.shape[2]}
    return builder.nodes(type(op).__name__, *inputs, count=1 + op.states, **attributes)
