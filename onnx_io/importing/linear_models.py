"""Spelling scikit-learn's linear models in plain nodes, so that their coefficients can train.

LinearRegressor and LinearClassifier keep them in attributes, which are no tensors of the graph.
"""

import numpy as np
import onnx
import onnx_ir as ir

from onnx_io.graphs import dims_of, opset_of, remove_nodes
from onnx_io.importing.roles import Role
from onnx_io.rewrites.editing import Editor, replace_value
from onnx_io.stored import ROLE_KEY, attributes_of, store, tensor_of
from singa_lite.backend import NumpyArray

_OPSET = 7
"""From here on, Add broadcasts as NumPy does."""
_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


def expand_linear_models(model: ir.Model) -> None:
    """A node in some rarer form stays as it is, and is evaluated without a gradient."""
    nodes = [node for node in model.graph.all_nodes() if _rows_of(node)]
    if not nodes or not _reaches_opset(model):
        return
    editor = Editor(model, "linear")
    for node in nodes:
        scores, attributes = _scores(editor, node), attributes_of(node)
        results = [editor.add(_TRANSFORMS[attributes.get("post_transform", "NONE")], scores)]
        if node.op_type == "LinearClassifier":
            best = editor.add("ArgMax", scores, axis=1, keepdims=0)
            labels = _labels_of(node)
            results.insert(0, editor.add("Gather", editor.constant(labels, labels.dtype), best))
        assert node.graph is not None
        node.graph.insert_before(node, editor.take())
        for old, new in zip(node.outputs, results):
            if old.name:
                replace_value(old, new)
        remove_nodes(node.graph, [node])


def _labels_of(node: ir.Node) -> NumpyArray:
    attributes = attributes_of(node)
    if texts := attributes.get("classlabels_strings"):
        return np.array(texts, object)
    return np.array(attributes.get("classlabels_ints", ()), np.int64)


def _rows_of(node: ir.Node) -> int:
    """How many scores a linear model gives, or 0 for any node that is not to be expanded."""
    is_linear = node.domain == "ai.onnx.ml" and node.op_type in (
        "LinearClassifier",
        "LinearRegressor",
    )
    if not is_linear or len(node.inputs) != 1 or node.inputs[0] is None:
        return 0
    attributes, is_classifier = attributes_of(node), node.op_type == "LinearClassifier"
    rows: int = len(_labels_of(node)) if is_classifier else attributes.get("targets", 1)
    count, intercepts = (len(attributes.get(name, ())) for name in ("coefficients", "intercepts"))
    fits = rows > 0 and count > 0 and count % rows == 0 and intercepts in (0, rows)
    transform = attributes.get("post_transform", "NONE")
    is_plain = transform in _TRANSFORMS if rows > 1 else transform == "NONE" and not is_classifier
    return rows if fits and is_plain and (intercepts or not is_classifier) else 0


def _reaches_opset(model: ir.Model) -> bool:
    """Converters declare the lowest opset that their nodes need. Raise it, if that changes none."""
    opset = opset_of(model)
    if opset >= _OPSET:
        return True
    for op_type in {node.op_type for node in model.graph.all_nodes() if not node.domain}:
        is_known = onnx.defs.has(op_type, _OPSET)
        if not is_known or onnx.defs.get_schema(op_type, _OPSET).since_version > opset:
            return False
    model.opset_imports.pop("ai.onnx", None)
    model.opset_imports[""] = _OPSET
    return True


def _scores(editor: Editor, node: ir.Node) -> ir.Value:
    """x @ coefficients.T + intercepts, with both shaped as scikit-learn has them."""
    attributes, (x,) = attributes_of(node), node.inputs
    coefficients = np.array(attributes["coefficients"], np.float32).reshape(_rows_of(node), -1)
    intercepts = np.array(attributes.get("intercepts", ()), np.float32)
    # A model for two classes has one row, which the converter writes out as minus and plus that.
    is_mirrored = node.op_type == "LinearClassifier" and len(coefficients) == 2
    is_mirrored = is_mirrored and not (coefficients.sum(0).any() or intercepts.sum())
    start = 1 if is_mirrored else 0

    def weight(name: str, values: NumpyArray) -> ir.Value:
        value = store(editor.model, editor.names.claim(name), values[start:])
        tensor_of(value).metadata_props[ROLE_KEY] = Role.WEIGHT.value
        return value

    rows = editor.add("Cast", x, to=ir.DataType.FLOAT)
    if x is None or len(dims_of(x) or ()) != 2:
        rows = editor.add("Reshape", rows, editor.constant([-1, coefficients.shape[1]]))
    matrix = editor.add("Transpose", weight("coefficients", coefficients))
    scores = editor.add("MatMul", rows, matrix)
    if intercepts.size:
        scores = editor.add("Add", scores, weight("intercepts", intercepts))
    return (
        editor.add("Concat", editor.add("Neg", scores), scores, axis=1) if is_mirrored else scores
    )
