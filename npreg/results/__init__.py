"""The results classes that estimators build on. They hold a fit, and label what it gives."""
