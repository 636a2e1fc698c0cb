"""Kernels and weighted kernel sums: the only loops over pairs of rows."""
