"""Running kernels: memory, the code cache and the thread pool."""
