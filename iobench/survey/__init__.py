"""What a dataset holds: the one summary behind `inspect`, `convert` and `run`."""
