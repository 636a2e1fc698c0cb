"""Single-index models."""
