"""Evaluating an ONNX graph on our operators."""
