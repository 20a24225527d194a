"""A node's attributes as Python values."""

from typing import Any

import onnx
from onnx import helper, numpy_helper


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    """Text becomes str, a list a tuple, and a tensor an array."""
    return _plain(helper.get_attribute_value(attribute))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def attributes_of(node: onnx.NodeProto, schema: onnx.defs.OpSchema | None = None) -> dict[str, Any]:
    """The node's attributes, and ONNX's defaults for those that it omits."""
    defaults = [declared.default_value for declared in schema.attributes.values()] if schema else []
    return {a.name: attribute_value(a) for a in (*defaults, *node.attribute) if a.type}
