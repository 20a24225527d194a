"""Functions of functions: graph mode, Jacobians and checkpointing."""
