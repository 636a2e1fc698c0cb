"""Choosing bandwidths, on arrays: criteria, the search, its guards, and rules."""
