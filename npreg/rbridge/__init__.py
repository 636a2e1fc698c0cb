"""Carry fits to and from R's np, and check one against the other. Needs the `r` extra."""

from npreg.rbridge.comparison import compare
from npreg.rbridge.convert import from_r, to_r
from npreg.rbridge.session import load_dataset, r_value, run_r

__all__ = ["compare", "from_r", "load_dataset", "r_value", "run_r", "to_r"]
