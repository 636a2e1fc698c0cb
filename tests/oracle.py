"""Kernel regression the naive way: dense weights, and one least-squares fit per row."""

from itertools import combinations_with_replacement

import numpy as np
import pandas as pd


def continuous_kernel(u, family="gaussian", order=2):
    if family == "gaussian":
        extra = {2: 1, 4: (3 - u**2) / 2, 6: (15 - 10 * u**2 + u**4) / 8}[order]
        return extra * np.exp(-(u**2) / 2) / np.sqrt(2 * np.pi)
    if family == "epanechnikov":
        return continuous_kernel(u / 5**0.5, "epan2", order) / 5**0.5
    inside = np.abs(u) < 1
    if family == "epan2":
        return inside * 0.75 * (1 - u**2) * {2: 1, 4: 15 / 8 * (1 - 7 * u**2 / 3)}[order]
    return inside * (15 / 16 * (1 - u**2) ** 2 if family == "quartic" else 0.5)


def kernel_matrix(
    data,
    new,
    bws,
    ckertype="gaussian",
    ckerorder=2,
    ukertype="aitchisonaitken",
    okertype="liracine",
):
    """Weights [new row, data row]; ordered factors have integer labels."""
    matrix = np.ones((len(new), len(data)))
    for name, bw in bws.items():
        column, at = data[name], np.asarray(new[name])[:, None]
        if not isinstance(column.dtype, pd.CategoricalDtype):
            matrix *= continuous_kernel((at - column.to_numpy()) / bw, ckertype, ckerorder)
            continue
        same, others = at == np.asarray(column), column.nunique() - 1
        if not column.cat.ordered and ukertype == "liracine":
            matrix *= np.where(same, 1, bw) / (1 + others * bw)
        elif not column.cat.ordered:
            matrix *= np.where(same, 1 - bw, bw / others)
        else:
            decay = bw ** np.abs(at - np.asarray(column))
            total = (bw ** np.abs(np.unique(column)[:, None] - np.asarray(column))).sum(axis=0)
            halved = (1 - bw) * np.where(same, 1, decay / 2)
            matrix *= {"liracine": decay, "racineliyan": decay / total, "wangvanryzin": halved}[
                okertype
            ]
    return matrix


def smoother_matrices(weights, x, at, degree):
    """l[coefficient, target, source] of local polynomials: the intercept, then the slopes."""
    powers = [
        list(axes)
        for total in range(degree + 1)
        for axes in combinations_with_replacement(range(x.shape[1]), total)
    ]
    rows = []
    for weight, point in zip(weights, at, strict=True):
        design = np.column_stack([(x - point)[:, axes].prod(axis=1) for axes in powers])
        rows.append(np.linalg.solve(design.T * weight @ design, design.T * weight))
    return np.transpose(rows, (1, 0, 2))


def mixed_data(seed, n=80):
    rng = np.random.default_rng(seed)
    x, z, g = rng.uniform(0, 2, n), rng.uniform(-1, 1, n), rng.integers(0, 3, n)
    o = rng.choice([0, 1, 3, 4], n)
    columns = {"x": x, "z": z, "g": pd.Categorical.from_codes(g, list("abc"))}
    columns |= {"o": pd.Categorical(o, ordered=True), "w": rng.uniform(0.3, 3, n)}
    y = np.sin(2 * x) + z**2 + 0.4 * g + 0.1 * o + rng.normal(0, 0.3, n)
    return pd.DataFrame({**columns, "y": y, "school": rng.integers(0, 15, n)})
