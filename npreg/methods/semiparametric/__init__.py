"""Partially linear, smooth coefficient and single-index models, and regression splines."""
