"""Local regression, inference for any linear smoother, and the tests built on them."""
