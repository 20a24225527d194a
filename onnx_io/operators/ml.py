"""The operators of ai.onnx.ml that surround a scikit-learn model, so that gradients pass them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import InitVar, dataclass

from onnx_io.errors import ModelError
from onnx_io.table import Node, reads
from singa_lite import Tensor, dtypes
from singa_lite import autograd as ag
from singa_lite.backend import NumpyArray
from singa_lite.ops.axes import resized

DOMAIN = "ai.onnx.ml"
Label = int | str


@dataclass(eq=False)
class LabelledRows:
    """ZipMap's result. It reads as a list with a dict {label: probability} for each example.

    `probabilities` (examples, labels) is its only field. So it has a gradient, graph mode can
    return it, and `predict` joins it over batches.
    """

    probabilities: Tensor | NumpyArray
    column_labels: InitVar[Sequence[Label]]

    def __post_init__(self, column_labels: Sequence[Label]) -> None:
        self.labels = tuple(column_labels)

    def __len__(self) -> int:
        return len(self.probabilities)

    def __iter__(self) -> Iterator[dict[Label, float]]:
        return (dict(zip(self.labels, row)) for row in self.probabilities.tolist())

    def __getitem__(self, index: int | slice) -> "dict[Label, float] | LabelledRows":
        if isinstance(index, slice):
            return LabelledRows(self.probabilities[index], self.labels)
        return dict(zip(self.labels, self.probabilities[index].tolist()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | LabelledRows) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


@reads("ZipMap", domain=DOMAIN)
def read_zip_map(node: Node, x: Tensor) -> tuple[LabelledRows]:
    labels = node["classlabels_strings"] or node["classlabels_int64s"] or ()
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise ModelError(f"It needs rows with a value for {len(labels)} labels, not {x.shape}.")
    return (LabelledRows(x if x.ndim == 2 else x.unsqueeze(0), labels),)


@reads("Scaler", domain=DOMAIN)
def read_scaler(node: Node, x: Tensor) -> Tensor:
    wide = x.astype(dtypes.promote(x.dtype, dtypes.float32))
    offset, scale = (Tensor(list(node[name]), wide.dtype) for name in ("offset", "scale"))
    return ag.mul(wide - offset, scale).astype(dtypes.float32)


@reads("Normalizer", domain=DOMAIN)
def read_normalizer(node: Node, x: Tensor) -> Tensor:
    """A row whose norm is zero stays as it is. "MAX" is the largest value, not magnitude."""
    x = x.astype(dtypes.float32)
    if node["norm"] == "MAX":
        norm = x.max(-1, keepdims=True)
    elif node["norm"] == "L1":
        norm = abs(x).sum(-1, keepdims=True)
    elif node["norm"] == "L2":
        norm = (x * x).sum(-1, keepdims=True).sqrt()
    else:
        raise ModelError(f"It needs a norm of 'MAX', 'L1' or 'L2', but got {node['norm']!r}.")
    return ag.div(x, ag.where(norm == 0, 1, norm))


@reads("Binarizer", domain=DOMAIN)
def read_binarizer(node: Node, x: Tensor) -> Tensor:
    return ag.greater(x, node["threshold"]).astype(x.dtype)


@reads("Imputer", domain=DOMAIN)
def read_imputer(node: Node, x: Tensor) -> Tensor:
    kind = "float" if dtypes.is_float(x.dtype) else "int64"
    missing, values = node[f"replaced_value_{kind}"], node[f"imputed_value_{kind}s"]
    is_missing = x != x if math.isnan(missing) else x == missing
    return ag.where(is_missing, Tensor(list(values), x.dtype), x)


@reads("ArrayFeatureExtractor", domain=DOMAIN)
def read_array_feature_extractor(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    """As in onnxruntime, a vector gives a matrix of one row."""
    within = ag.CheckBounds(0, x.shape[-1], "ArrayFeatureExtractor needs indices")
    return ag.gather(x.unsqueeze(0) if x.ndim == 1 else x, -1, within(indices.flatten()))


@reads("FeatureVectorizer", domain=DOMAIN)
def read_feature_vectorizer(node: Node, *xs: Tensor) -> Tensor:
    rows = [x.unsqueeze(0) if x.ndim == 1 else ag.flatten(x) for x in xs]
    widths = zip(rows, node["inputdimensions"], strict=True)
    return ag.cat([resized(x.astype(dtypes.float32), 1, width) for x, width in widths], 1)
