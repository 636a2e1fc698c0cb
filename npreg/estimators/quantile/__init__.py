"""Kernel quantile regression."""
