"""Tensor, Operator, the tape, the backward pass, hooks, and eager mode's cache."""
