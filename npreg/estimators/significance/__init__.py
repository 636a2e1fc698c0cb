"""The test of a kernel regression's terms."""
