"""What the search asks of a selection criterion."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from npreg.bandwidths.dimensions import Dimension, Parameter, product_kernel
from npreg.common import Floats
from npreg.engine.axes import plain_terms
from npreg.engine.sums import estimate_seconds
from npreg.sampling.sample import Sample

Evaluation = tuple[float, Callable[[], Floats]]
"""A criterion's value, and a function giving its gradient in log h, λ or any other parameter."""


class Criterion(ABC):
    """A selection criterion on one sample, in the sign and scale of np's `fval`.

    A subclass defines `__call__`, and overrides whichever of these differ.

    Attributes
    ----------
    maximise
        Whether larger values are better, as for a likelihood.
    can_hold_out_groups
        False if it judges the fit on all rows, as AIC does, and so cannot hold out groups.
    terms
        The kernel sums that one evaluation needs, from which its time is estimated.
    """

    maximise = False
    can_hold_out_groups = True
    terms = plain_terms(1)

    def __init__(self, sample: Sample, dimensions: Sequence[Dimension]) -> None:
        self.sample = sample
        self.dimensions = dimensions

    @property
    def parameters(self) -> Sequence[Parameter]:
        """What the search chooses: by default, one bandwidth for each dimension."""
        return self.dimensions

    @abstractmethod
    def __call__(self, values: Floats) -> Evaluation:
        """The criterion at these values of the parameters, and a function giving its gradient.

        The criterion is NaN or infinite where the bandwidths are invalid.
        """

    def unit(self, value: float) -> float:
        """The amount to which changes in the criterion are relative, near this value.

        Tolerances are shares of it, and n·change/unit is read as a likelihood-ratio statistic.
        """
        return abs(value)

    def loss(self, values: Floats) -> tuple[float, float]:
        """The value as something to minimise, infinite where it is invalid, and its `unit`."""
        value = self(values)[0]
        if not math.isfinite(value):
            return math.inf, 1.0
        loss = -value if self.maximise else value
        return loss, self.unit(value)

    def seconds(self, values: Floats) -> float:
        """The estimated time of one evaluation on one core."""
        kernel = product_kernel(self.dimensions, values)
        return estimate_seconds(self.sample.held_out, kernel, self.terms)

    def row_losses(self, values: Floats) -> Floats | None:
        """Each row's negative log-likelihood, or None if this criterion is not a likelihood."""
        return None


CriterionFactory = Callable[[Sample], Criterion]
"""Builds a criterion on a sample, or on any subsample of it."""
