"""Tools that watch or check a computation: gradcheck, the profiler, anomaly mode, pictures."""
