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
    """A criterion on one sample, in the sign and scale of np's `fval`."""

    maximise = False
    holds_out = True  # False if it judges the fit on all rows, and so cannot hold out groups
    terms = plain_terms(1)

    def __init__(self, sample: Sample, dimensions: Sequence[Dimension]) -> None:
        self.sample, self.dimensions = sample, dimensions

    @property
    def parameters(self) -> Sequence[Parameter]:
        return self.dimensions

    @abstractmethod
    def __call__(self, values: Floats) -> Evaluation:
        """The value is NaN or infinite where the bandwidths are invalid."""

    def unit(self, value: float) -> float:
        """The change against which the search measures progress."""
        return abs(value)

    def loss(self, values: Floats) -> tuple[float, float]:
        """The value as something to minimise, infinite where it is invalid, and its `unit`."""
        value = self(values)[0]
        if not math.isfinite(value):
            return math.inf, 1.0
        return -value if self.maximise else value, self.unit(value)

    def seconds(self, values: Floats) -> float:
        """The estimated time of one value on one core."""
        kernel = product_kernel(self.dimensions, values)
        return estimate_seconds(self.sample.held_out, kernel, self.terms)

    def row_losses(self, values: Floats) -> Floats | None:
        """Each row's negative log-likelihood, if this criterion is a likelihood."""
        return None


CriterionFactory = Callable[[Sample], Criterion]
