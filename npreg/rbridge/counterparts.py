"""What np calls each estimator and its results: one row for each."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Counterpart:
    """An estimator that both packages have, under the same `name`.

    Attributes
    ----------
    bandwidth_function
        np's function that makes its bandwidth object.
    classes
        The R classes that stand for it: of np's fit, and of a bandwidth object that is its own.
    quantity
        What `compare` calls the estimate.
    estimate, error, gradient
        The fields of np's fit that hold these, if any does.
    family
        A "mean" is a regression on smoothed variables alone, and a "linear" model has a model
        matrix too. A "joint" model is a distribution of all variables, and a "conditional" one
        smooths the response as well as what conditions it.
    cumulative
        Whether it rests on a distribution function, and so on integrated kernels.
    """

    name: str
    bandwidth_function: str
    classes: tuple[str, ...]
    family: Literal["mean", "linear", "joint", "conditional"]
    quantity: str
    estimate: str
    error: str | None = None
    gradient: str | None = None
    cumulative: bool = False


_ROWS = (
    Counterpart(
        "npreg", "npregbw", ("npregression", "rbandwidth"), "mean", "mean", "mean", "merr", "grad"
    ),
    Counterpart(
        "npudens", "npudensbw", ("npdensity", "bandwidth"), "joint", "density", "dens", "derr"
    ),
    Counterpart(
        "npudist",
        "npudistbw",
        ("npdistribution", "dbandwidth"),
        "joint",
        "distribution",
        estimate="dist",
        error="derr",
        cumulative=True,
    ),
    Counterpart(
        "npcdens",
        "npcdensbw",
        ("condensity", "conbandwidth"),
        "conditional",
        "density",
        estimate="condens",
        error="conderr",
        gradient="congrad",
    ),
    Counterpart("npconmode", "npcdensbw", ("conmode",), "conditional", "mode", "conmode"),
    Counterpart(
        "npcdist",
        "npcdistbw",
        ("condistribution", "condbandwidth"),
        "conditional",
        "distribution",
        estimate="condist",
        error="conderr",
        gradient="congrad",
        cumulative=True,
    ),
    Counterpart(
        "npqreg",
        "npcdistbw",
        ("qregression",),
        "conditional",
        "quantile",
        estimate="quantile",
        cumulative=True,
    ),
    Counterpart("npplreg", "npplregbw", ("plregression", "plbandwidth"), "linear", "mean", "mean"),
    Counterpart(
        "npscoef",
        "npscoefbw",
        ("smoothcoefficient", "scbandwidth"),
        "linear",
        "mean",
        estimate="mean",
        error="merr",
    ),
    Counterpart(
        "npindex",
        "npindexbw",
        ("singleindex", "sibandwidth"),
        "linear",
        "mean",
        estimate="mean",
        gradient="grad",
    ),
)
COUNTERPARTS = {row.name: row for row in _ROWS}
BY_R_CLASS = {r_class: row for row in _ROWS for r_class in row.classes}
