"""Nonparametric econometrics on continuous and categorical data."""

from npreg.models.imputation import krr_impute

__all__ = ["krr_impute"]
