"""Densities, distribution functions and quantiles, as ratios of kernel-weighted means."""
