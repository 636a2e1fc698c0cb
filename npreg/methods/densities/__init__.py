"""Densities, distribution functions and quantiles, conditional or not."""
