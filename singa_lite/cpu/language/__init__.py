"""The kernel language: Python functions that emit LLVM IR as they run."""
