"""Kernel ridge regression imputation."""
