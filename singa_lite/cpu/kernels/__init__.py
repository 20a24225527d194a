"""The kernels. Beside each stands a planner, which turns views of memory into launches."""
