"""Kernels written in Python and compiled by LLVM, the thread pool, and the code cache.

A kernel is a function that emits code when called (`language`). Beside each stands a planner,
which takes strided views of memory (`views`) and returns the launches that compute them (`launch`).
"""
