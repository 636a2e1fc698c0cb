"""The smooth coefficient model."""
