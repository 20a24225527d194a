"""Running in onnxruntime the nodes that we have no operator for."""
