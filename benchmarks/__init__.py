"""Timings beside PyTorch, JAX and onnxruntime. Run `python -m benchmarks --help`."""
