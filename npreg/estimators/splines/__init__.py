"""Regression splines for continuous and categorical data."""
