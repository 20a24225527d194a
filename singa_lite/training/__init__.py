"""What a Model does beyond one step: `fit` and its kin, checkpoints and the summary."""
