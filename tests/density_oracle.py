"""Densities by dense matrices, straight from their definitions, and data to try them on."""

import numpy as np
import pandas as pd
from scipy.stats import norm


def mixed_data(n=80, seed=0):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=n), rng.integers(0, 3, n)
    y = np.sin(x) + 0.4 * g + rng.normal(0, 0.5, n)
    columns = {"y": y, "x": x, "z": 0.7 * x + rng.normal(size=n), "share": rng.beta(1, 1.5, n)}
    factors = {"g": pd.Categorical(g), "o": pd.Categorical(rng.integers(0, 4, n), ordered=True)}
    return pd.DataFrame(columns | factors | {"w": rng.uniform(0.3, 3, n), "c": np.arange(n) // 4})


def kernel(data, at, bws, integral=False, given=False, bounds=None, shape=norm.pdf):
    """The default product kernel as [row of `at`, row of `data`]."""
    product = np.ones((len(at), len(data)))
    for name, h in bws.items():
        column, points = data[name].to_numpy(float), np.asarray(at[name], float)[:, None]
        if name == "g":
            product *= np.where(points == column, 1 - h, h / 2)
        elif name == "o":
            table = h ** np.abs(np.arange(4)[:, None] - column)
            table = table if given else table / table.sum(axis=0)
            product *= (table.cumsum(axis=0) if integral else table)[points[:, 0].astype(int)]
        elif bounds and name in bounds:  # (0, 1), by reflecting the rows
            images = [sign * column + shift for sign in (1, -1) for shift in range(-8, 9, 2)]
            product *= sum(shape((points - image) / h) / h for image in images)
        else:
            u = (points - column) / h
            product *= norm.cdf(u) if integral else shape(u) / h
    return product


def shares(data, at, given, weights, held_out=None):
    """Each row's share in the mean at each row of `at`."""
    matrix = kernel(data, at, given, given=True) * weights
    if held_out is not None:
        matrix *= held_out[:, None] != held_out
    return matrix / matrix.sum(axis=1, keepdims=True)


def estimate(data, at, outcomes, given, weights, held_out=None, **options):
    """The estimates, and each row's influence on them."""
    share = shares(data, at, given, weights, held_out)
    terms = kernel(data, at, outcomes, **options)
    mean = (share * terms).sum(axis=1)
    return mean, share * (terms - mean[:, None])
