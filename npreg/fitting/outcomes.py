"""The set-up of densities, distributions, quantiles and modes: outcomes, given other variables."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np

from npreg.bandwidths.criterion import Criterion
from npreg.bandwidths.dimensions import Continuous, Dimension
from npreg.bandwidths.rules import RULES_OF_THUMB, Rule
from npreg.common import Floats, check_choice
from npreg.data import Block, Dataset
from npreg.data.linear import is_constant
from npreg.fitting.model import Model, make_dimensions, make_sample
from npreg.fitting.options import Options
from npreg.smoothing.kernel_means.criteria import (
    ConditionalSquareCV,
    DistributionCV,
    LikelihoodCV,
    distribution_reference,
)

Bounds = Mapping[str, tuple[float | None, float | None]]

# A distribution function whose h moves with the point can fall as well as rise.
MonotoneBandwidthType = Literal["fixed", "adaptive_nn"]

DISTRIBUTION_RULES: dict[str, Rule] = {"normal-reference": distribution_reference}


def conditional_density_model(
    estimator: str, dataset: Dataset, options: Options, **settings: Any
) -> Model:
    """The density of the response given the other variables.

    It has no plug-in rule, which would see each margin's curvature and not the conditional's.
    """
    criteria = {"cv.ml": LikelihoodCV, "cv.ls": ConditionalSquareCV}
    return outcome_model(estimator, dataset, options, criteria, RULES_OF_THUMB, **settings)


def conditional_distribution_model(estimator: str, dataset: Dataset, options: Options) -> Model:
    """The distribution function of the response given the other variables."""
    criteria = {"cv.ls": DistributionCV}
    return outcome_model(estimator, dataset, options, criteria, DISTRIBUTION_RULES, cumulated=True)


def outcome_model(
    estimator: str,
    dataset: Dataset,
    options: Options,
    criteria: Mapping[str, Callable[..., Criterion]],
    rules: Mapping[str, Rule],
    cumulated: bool = False,
    **settings: Any,
) -> Model:
    """A model of the outcomes and then, if the formula has a response, of what conditions them.

    It is of their distribution function if `cumulated`, and otherwise of their density.
    """
    outcomes = joint = outcomes_of(dataset)
    dimensions = make_dimensions(dataset, outcomes, options, density=True)
    if outcomes is dataset.response:
        dimensions += make_dimensions(dataset, dataset.parts[0], options)
        joint = outcomes.joined(dataset.parts[0])
    for variable, column in zip(outcomes.variables, outcomes.values.T, strict=True):
        if is_constant(column):
            raise ValueError(f"{variable.name!r} is constant, so it has no distribution to smooth.")
    if cumulated:
        require_order(estimator, outcomes)
        for dimension in dimensions:
            if isinstance(dimension, Continuous):
                dimension.cumulate()
    # Stored bandwidths bring their bounds unchecked.
    _set_bounds(read_bounds(settings.get("bounds")) or {}, outcomes, dimensions, options)
    return Model(
        make_sample(dataset, joint, dataset.response.values),
        dimensions,
        criteria,
        rules,
        estimator=estimator,
        dataset=dataset,
        options=options,
        variables=joint.variables,
        settings=settings,
    )


def outcomes_of(dataset: Dataset) -> Block:
    """The variables whose distribution is estimated: the response, or without one all of them."""
    return dataset.response if dataset.response.variables else dataset.parts[0]


def require_order(what: str, outcomes: Block) -> None:
    """Refuse unordered outcomes, which `what` cannot rank."""
    for variable in outcomes.variables:
        if variable.kind == "unordered":
            raise ValueError(
                f"{what} needs values that can be ranked, but {variable.name!r} is unordered. If "
                "its levels have an order, write ordered(x, levels=[...])."
            )


def read_probabilities(option: str, given: Any) -> Floats:
    """One or more numbers strictly between 0 and 1."""
    values = np.atleast_1d(given)
    are_numbers = values.ndim == 1 and len(values) and values.dtype.kind in "iuf"
    if not are_numbers or not ((values > 0) & (values < 1)).all():
        raise ValueError(f"{option} must be numbers strictly between 0 and 1, not {given!r}.")
    return values.astype(float)


def read_bounds(bounds: Bounds | None) -> dict[str, list[float | None]] | None:
    """Bounds in the form in which a `Bandwidth` stores them, with None for an open end."""
    if bounds is None:
        return None
    if not isinstance(bounds, Mapping):
        raise TypeError(f"bounds must be a dict such as {{'x': (0, None)}}, not {bounds!r}.")
    stored = {}
    for name, ends in bounds.items():
        paired = isinstance(ends, tuple | list | np.ndarray) and len(ends) == 2
        if not paired or not all(end is None or isinstance(end, Real) for end in ends):
            raise TypeError(f"bounds[{name!r}] must be (low, high), with None for an open end.")
        low, high = _with_infinite_ends(ends)
        if not low < high:
            raise ValueError(f"bounds[{name!r}] must have low < high, not {ends!r}.")
        stored[name] = [float(end) if math.isfinite(end) else None for end in (low, high)]
    return stored


def _with_infinite_ends(ends: Sequence[float | None]) -> tuple[float, float]:
    low, high = ends
    return -math.inf if low is None else low, math.inf if high is None else high


def _set_bounds(
    bounds: Mapping[str, Sequence[float | None]],
    outcomes: Block,
    dimensions: Sequence[Dimension],
    options: Options,
) -> None:
    for name, ends in bounds.items():
        check_choice("bounds", name, outcomes.names)
        dimension = dimensions[outcomes.names.index(name)]
        if not isinstance(dimension, Continuous):
            raise ValueError(f"bounds apply to continuous variables, but {name!r} is a factor.")
        if options.bwtype != "fixed":
            raise ValueError(f"bounds need bwtype='fixed', not bwtype={options.bwtype!r}.")
        low, high = _with_infinite_ends(ends)
        outside = dimension.column[(dimension.column < low) | (dimension.column > high)]
        if len(outside):
            raise ValueError(
                f"{name!r} lies outside its bounds {tuple(ends)} in {len(outside)} rows, such as "
                f"{outside[0]:g}. Widen the bounds or remove those rows."
            )
        dimension.bounds = low, high
