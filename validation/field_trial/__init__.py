"""Default calls of every estimator on public data. See docs/field-trial.md."""
