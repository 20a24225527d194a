"""Reading and editing ONNX's protobuf messages, for import and export alike."""
