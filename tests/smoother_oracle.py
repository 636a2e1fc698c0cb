"""A small sample, and local regression on it as dense matrices, one target at a time."""

import numpy as np
import pandas as pd

FORMULA, BWS = "y ~ x + z + g", [0.3, 0.6, 0.2]
DESIGNS = [{}, {"weights": "w"}, {"cluster": "school"}, {"weights": "w", "cluster": "school"}]


def sample(n=120, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.uniform(-1, 1, n), "z": rng.normal(size=n)})
    data["g"], data["w"] = rng.choice(["a", "b", "c"], n), rng.uniform(0.5, 3, n)
    data["school"] = rng.integers(n // 5, size=n)
    noise = (0.3 + 0.1 * data.x) * rng.normal(size=n)
    return data.assign(y=np.sin(2 * data.x) + 0.5 * data.z + 0.4 * (data.g == "b") + noise)


def shares(data, design):
    weights = data.w.to_numpy() if "weights" in design else np.ones(len(data))
    return weights / weights.sum()


def membership(data, design):
    """[cluster or row, row]: what adds rows up within their sampling units."""
    units = data.school if "cluster" in design else data.index
    return pd.get_dummies(units).to_numpy(float).T


def kernel(data, new):
    x, z = (
        (data[v].to_numpy() - new[[v]].to_numpy()) / h for v, h in zip("xz", BWS[:2], strict=True)
    )
    same = data.g.to_numpy(str) == new[["g"]].to_numpy(str)
    return np.exp(-(x**2 + z**2) / 2) * np.where(same, 1 - BWS[2], BWS[2] / 2)


def weights(data, new, design, kind, slope=False):
    """l[target, row] of the "lc", "ll" or bias-"corrected" fit, or of its slope in x."""
    rows = []
    for target, near in zip(new.itertuples(), kernel(data, new), strict=True):
        near = near * shares(data, design)
        x, z = (data.x.to_numpy() - target.x) / BWS[0], (data.z.to_numpy() - target.z) / BWS[1]
        dummies = [1.0 * (data.g == level).to_numpy() - (target.g == level) for level in "bc"]
        columns = [x**0, x, z, *dummies, x * z, x**2, z**2, x**3, z**3]
        size = {"lc": 1, "ll": 3, "corrected": 10}[kind]
        local = np.column_stack(columns[:size])
        ridge = near.sum() * np.diag(([0] * 5 + [1e-3] * 3 + [1e-2] * 2)[:size])
        solved = np.linalg.solve(local.T * near @ local + ridge, local.T * near)
        rows.append(solved[1] / BWS[0] if slope else solved[0])
    return np.array(rows)


def residuals(data, design, kind):
    hat, count = weights(data, data, design, kind), len(membership(data, design))
    left = np.eye(len(data)) - hat
    scaled = left @ data.y.to_numpy() / np.linalg.norm(left, axis=1)
    if "cluster" not in design:
        return scaled
    mates = data.school.to_numpy() == data[["school"]].to_numpy()
    return (scaled + hat * (mates - np.eye(len(data))) @ scaled / 2) * np.sqrt(count / (count - 1))
