"""Kernel ridge imputation: the fit, the response weights and the variance of the mean."""
