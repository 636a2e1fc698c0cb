"""The mathematics of each estimator, on plain arrays."""
