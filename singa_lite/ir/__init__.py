"""Trace primitives, rewrite the trace, plan memory and replay it. Knows no Tensor."""
