"""Nonparametric econometrics on continuous and categorical data."""
