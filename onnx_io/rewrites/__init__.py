"""Functions from one ONNX graph to another."""
