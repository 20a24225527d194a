"""Timings beside PyTorch, JAX, onnxruntime and OpenVINO. Run `python -m benchmarks --help`."""
