"""The sample, the design by which it was drawn, and resamples of it."""
