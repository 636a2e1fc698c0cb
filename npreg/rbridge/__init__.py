"""Carry fits to and from R's np, and check one against the other. Needs the `r` extra."""

from npreg.rbridge.session import load_dataset, r_value, run_r

__all__ = ["load_dataset", "r_value", "run_r"]
