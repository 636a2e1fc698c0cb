"""Seeded problems that need no R to build, on which np's answers are recorded.

On each of DESIGNS the bandwidth search must end no worse than np's. MODELS has every estimator at
given bandwidths, spelled in Python and, independently of the bridge, in R.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd


def sine(rng, n):
    x = rng.uniform(0, 1, n)
    return {"y": np.sin(2 * np.pi * x) + rng.normal(0, 0.4, n), "x": x}


def ripple(rng, n):
    """A faint, fast wave on a slow one: one minimum follows it and another smooths it away."""
    x = rng.uniform(0, 1, n)
    return {"y": np.sin(3 * x) + 0.17 * np.sin(60 * x) + rng.normal(0, 0.3, n), "x": x}


def doppler(rng, n):
    x = rng.uniform(0, 1, n)
    mean = np.sqrt(x * (1 - x)) * np.sin(2.1 * np.pi / (x + 0.05))
    return {"y": mean + rng.normal(0, 0.1, n), "x": x}


def irrelevant(rng, n):
    x, z, g = rng.normal(size=n), rng.uniform(-1, 1, n), rng.integers(0, 4, n)
    return {"y": np.cos(1.5 * x) + rng.normal(0, 0.5, n), "x": x, "z": z, "g": _factor(g)}


def noise(rng, n):
    return {"y": rng.normal(size=n), "x": rng.normal(size=n), "z": rng.uniform(size=n)}


def partly_linear(rng, n):
    x, z, w = rng.uniform(-2, 2, (3, n))
    return {"y": 2 * x + np.sin(2 * z) - 0.5 * w + rng.normal(0, 0.5, n), "x": x, "z": z, "w": w}


def interaction(rng, n):
    """Neither variable matters alone, and they are correlated."""
    x = rng.normal(size=n)
    z = 0.5 * x + rng.normal(size=n)
    return {"y": np.tanh(x * z) + rng.normal(0, 0.4, n), "x": x, "z": z}


def factors(rng, n):
    x, g, o = rng.uniform(0, 3, n), rng.integers(0, 3, n), rng.binomial(5, 0.4, n)
    y = np.sin(2 * x) * (1 + 0.4 * (g == 1)) + 0.25 * o + rng.normal(0, 0.5, n)
    return {"y": y, "x": x, "g": _factor(g), "o": pd.Categorical(o, ordered=True)}


def cells(rng, n):
    g, k, o = rng.integers(0, 5, n), rng.integers(0, 2, n), rng.poisson(2, n)
    y = 0.3 * g + np.sqrt(o) + rng.normal(size=n)
    return {"y": y, "g": _factor(g), "k": _factor(k), "o": pd.Categorical(o, ordered=True)}


def skewed(rng, n):
    """Incomes in large units beside a share, with noise that grows with income."""
    x, z = 2e4 * rng.lognormal(0, 0.6, n), rng.beta(1, 4, n)
    return {"y": np.log(x) + 2 * z**2 + rng.normal(0, 0.1 + x / 2e5), "x": x, "z": z}


def earnings(rng, n):
    x, z, g = rng.integers(8, 19, n), rng.integers(0, 41, n), rng.integers(0, 2, n)
    y = 0.08 * x + 0.05 * z - 0.001 * z**2 - 0.2 * g + 0.25 * rng.standard_t(5, n)
    return {"y": y, "x": x.astype(float), "z": z.astype(float), "g": _factor(g)}


def claw(rng, n):
    """Five spikes on a normal density, which give the criteria two optima."""
    spikes = rng.integers(-2, 3, n) / 2 + rng.normal(0, 0.1, n)
    return {"x": np.where(rng.random(n) < 0.5, rng.normal(size=n), spikes)}


def clumps(rng, n):
    side = rng.random(n) < 0.35
    x = np.where(side, rng.normal(-2, 0.3, n), rng.normal(1, 1, n))
    return {"x": x, "z": 0.6 * x + rng.normal(0, 0.7, n), "w": rng.uniform(size=n)}


def _factor(codes):
    return pd.Categorical.from_codes(codes, list("abcde")[: codes.max() + 1])


@dataclass(frozen=True)
class Design:
    """A search: `getattr(npreg, estimator)(formula, data(), **options)`, and np's alike."""

    draw: Callable
    rows: int
    formula: str
    bwmethod: str
    regtype: str | None = None

    @property
    def name(self):
        return f"{self.draw.__name__}-{self.regtype or 'density'}-{self.bwmethod}"

    @property
    def estimator(self):
        return "npreg" if self.regtype else "npudens"

    @property
    def options(self):
        """The kernel is named because npreg's default for an ordered density is not np's."""
        options = {"bwmethod": self.bwmethod, "okertype": "liracine"}
        return options | ({"regtype": self.regtype} if self.regtype else {})

    def data(self):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return pd.DataFrame(self.draw(rng, self.rows))


DESIGNS = [
    Design(sine, 150, "y ~ x", "cv.ls", "lc"),
    Design(ripple, 400, "y ~ x", "cv.ls", "lc"),
    Design(ripple, 400, "y ~ x", "cv.ls", "ll"),
    Design(ripple, 300, "y ~ x", "cv.aic", "ll"),
    Design(doppler, 400, "y ~ x", "cv.aic", "lc"),
    Design(irrelevant, 250, "y ~ x + z + g", "cv.ls", "lc"),
    Design(irrelevant, 200, "y ~ x + z + g", "cv.ls", "ll"),
    Design(irrelevant, 200, "y ~ x + z + g", "cv.aic", "lc"),
    Design(noise, 150, "y ~ x + z", "cv.ls", "lc"),
    Design(partly_linear, 200, "y ~ x + z + w", "cv.ls", "ll"),
    Design(partly_linear, 150, "y ~ x + z + w", "cv.aic", "ll"),
    Design(interaction, 300, "y ~ x + z", "cv.ls", "lc"),
    Design(interaction, 200, "y ~ x + z", "cv.ls", "ll"),
    Design(factors, 250, "y ~ x + g + o", "cv.ls", "lc"),
    Design(factors, 200, "y ~ x + g + o", "cv.aic", "ll"),
    Design(cells, 300, "y ~ g + k + o", "cv.ls", "lc"),
    Design(skewed, 250, "y ~ x + z", "cv.ls", "lc"),
    Design(skewed, 200, "y ~ x + z", "cv.ls", "ll"),
    Design(earnings, 250, "y ~ x + z + g", "cv.aic", "lc"),
    Design(earnings, 200, "y ~ x + z + g", "cv.ls", "ll"),
    Design(claw, 400, "~ x", "cv.ml"),
    Design(claw, 400, "~ x", "cv.ls"),
    Design(clumps, 250, "~ x + z + w", "cv.ml"),
    Design(clumps, 200, "~ x + z", "cv.ls"),
    Design(skewed, 300, "~ x + z", "cv.ml"),
    Design(skewed, 200, "~ x + z", "cv.ls"),
    Design(factors, 250, "~ y + g + o", "cv.ml"),
    Design(factors, 150, "~ y + g + o", "cv.ls"),
    Design(cells, 200, "~ g + k + o", "cv.ml"),
    Design(irrelevant, 150, "~ y + x + g", "cv.ls"),
]


def mixed_sample(rows=80, seed=0):
    """Levels are out of alphabetical order, and the counts `k` have a gap."""
    rng = np.random.default_rng(seed)
    (x, z, w), (g, o, k) = rng.normal(size=(3, rows)), rng.integers(3, size=(3, rows))
    y = np.sin(2 * x) + 0.5 * z + 0.4 * g - 0.3 * o + rng.normal(0, 0.4, rows)
    factors = {
        "g": pd.Categorical.from_codes(g, ["west", "east", "north"]),
        "o": pd.Categorical.from_codes(o, ["low", "mid", "high"], ordered=True),
        "k": pd.Categorical.from_codes(k, [0, 1, 4], ordered=True),
    }
    return pd.DataFrame({"y": y, "b": (y > 0) * 1.0, "x": x, "z": z, "w": w, **factors})


@dataclass(frozen=True)
class Model:
    """`r_bandwidths` opens the call to np's bandwidth function."""

    name: str
    formula: str
    options: dict
    r_bandwidths: str
    r_fit: str = ""
    estimates: str = "fitted(fit)"
    tolerance: float = 1e-9

    @property
    def estimator(self):
        return self.name.split()[0]

    @property
    def r_code(self):
        bw = f"{self.r_bandwidths}, data = data, bandwidth.compute = FALSE)"
        return f"bw <- suppressWarnings({bw}); fit <- {self.estimator}(bw{self.r_fit})"


MODELS = [
    Model(
        "npreg lc", "y ~ x + g + o + k", {"bws": [0.4, 0.2, 0.3, 0.7]},
        "npregbw(y ~ x + g + o + k, bws = c(0.4, 0.2, 0.3, 0.7)",
    ),
    Model(
        "npreg ll", "y ~ x + z + g + o",
        {"bws": [1.4, 1.9, 0.5, 0.6], "regtype": "ll", "bwmethod": "cv.aic",
         "ckertype": "epanechnikov", "ukertype": "liracine", "okertype": "wangvanryzin"},
        """npregbw(y ~ x + z + g + o, bws = c(1.4, 1.9, 0.5, 0.6), regtype = "ll",
        bwmethod = "cv.aic", ckertype = "epanechnikov", ukertype = "liracine",
        okertype = "wangvanryzin" """,
    ),
    Model(
        "npreg neighbours", "y ~ x + g", {"bws": [12, 0.2], "bwtype": "generalized_nn"},
        'npregbw(y ~ x + g, bws = c(12, 0.2), bwtype = "generalized_nn"',
    ),
    Model(
        "npudens", "~ x + g + o", {"bws": [0.5, 0.2, 0.3], "okertype": "liracine"},
        "npudensbw(~ x + g + o, bws = c(0.5, 0.2, 0.3)",
    ),
    Model(
        "npudens order 4", "~ x + z", {"bws": [0.8, 0.9], "ckerorder": 4, "bwmethod": "cv.ls"},
        'npudensbw(~ x + z, bws = c(0.8, 0.9), ckerorder = 4, bwmethod = "cv.ls"',
    ),
    Model(
        "npudist", "~ x + k", {"bws": [0.5, 0.3], "okertype": "liracine"},
        "npudistbw(~ x + k, bws = c(0.5, 0.3)", tolerance=1e-7,
    ),
    Model(
        "npcdens", "y + g ~ x + o", {"bws": [0.4, 0.2, 0.5, 0.3]},
        "npcdensbw(y + g ~ x + o, bws = c(0.4, 0.2, 0.5, 0.3)",
    ),
    Model(
        "npcdist", "y ~ x + g", {"bws": [0.3, 0.5, 0.2]},
        "npcdistbw(y ~ x + g, bws = c(0.3, 0.5, 0.2)", tolerance=1e-7,
    ),
    Model(
        "npqreg", "y ~ x + o", {"bws": [0.3, 0.8, 0.5], "tau": 0.4},
        "npcdistbw(y ~ x + o, bws = c(0.3, 0.8, 0.5)", ", tau = 0.4", "fit$quantile", 1e-4,
    ),
    Model(
        "npconmode", "g ~ y + o", {"bws": [0.1, 0.5, 0.3]},
        "npcdensbw(g ~ y + o, bws = c(0.1, 0.5, 0.3)", estimates="fit$conmode",
    ),
    Model(
        "npplreg", "y ~ z + w | x + g", {"bws": [[0.3, 0.2], [0.9, 0.6], [0.8, 0.5]]},
        "npplregbw(y ~ z + w | x + g, bws = rbind(c(0.3, 0.2), c(0.9, 0.6), c(0.8, 0.5))",
    ),
    Model(
        "npscoef", "y ~ z | x + o", {"bws": [0.6, 0.4]},
        "npscoefbw(y ~ z | x + o, bws = c(0.6, 0.4)",
    ),
    Model(
        "npindex ichimura", "y ~ x + z + w", {"bws": 0.4, "beta": [1, 0.8, -0.1]},
        "npindexbw(y ~ x + z + w, bws = c(1, 0.8, -0.1, 0.4)",
    ),
    Model(
        "npindex kleinspady", "b ~ x + z", {"bws": 0.6, "beta": [1, 0.8], "method": "kleinspady"},
        'npindexbw(b ~ x + z, bws = c(1, 0.8, 0.6), method = "kleinspady"',
    ),
]  # fmt: skip
