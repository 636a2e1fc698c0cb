"""Variances and degrees of freedom for any smoother: at points, and for averages."""
