"""The test of a fitted statsmodels regression against a kernel alternative."""
