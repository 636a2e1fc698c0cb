"""Kernel ridge regression on a low-rank basis."""
