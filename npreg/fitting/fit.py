"""What an estimator's mathematics returns, and all that results, plots and R need of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from npreg.bandwidths.dimensions import product_kernel
from npreg.bandwidths.selection import Selection
from npreg.common import Bools, Floats, check_choice, warn
from npreg.data import Block, Dataset, NewRows
from npreg.engine.axes import Axis
from npreg.fitting.bandwidths import describe, guard_records
from npreg.fitting.model import Model
from npreg.fitting.options import Options
from npreg.outputs.bandwidth import Bandwidth
from npreg.outputs.prediction import Pointwise, Prediction
from npreg.sampling.sample import Sample

Target = Callable[[Floats], Pointwise]
"""Something estimated at coded rows, with its errors: a mean, a slope, a density or a quantile."""

# A point lies in a gap if all rows together weigh less there than this share of one row at it.
GAP_WEIGHT = 1e-3


class Fit(ABC):
    """A model at its bandwidths. Everything else is computed when first asked for.

    Its methods take complete, coded rows of `block`, and give arrays.
    """

    def __init__(self, model: Model, selection: Selection) -> None:
        self.model = model
        self.selection = selection
        for doubt in self.search_doubts:
            warn(doubt)

    @property
    def dataset(self) -> Dataset:
        return self.model.dataset

    @property
    def options(self) -> Options:
        return self.model.options

    @property
    def sample(self) -> Sample:
        """The sample on which estimates rest, with any clusters that the guards found."""
        return self.selection.sample

    @property
    def block(self) -> Block:
        """The variables that a prediction needs."""
        return self.dataset.parts[0]

    @abstractmethod
    def estimate(self, rows: Floats) -> Floats:
        """The estimate at each row."""

    @abstractmethod
    def pointwise(self, rows: Floats) -> Pointwise:
        """The estimate at each row, with what its interval needs."""

    @cached_property
    def fitted(self) -> Floats:
        """The estimate at the sample's rows."""
        return self.estimate(self.block.values)

    def prediction(self, target: Target, rows: NewRows) -> Prediction:
        """A target at these rows, as users get it."""
        if not len(rows.values):
            return Prediction(Pointwise.empty(), rows, np.empty(0, dtype=bool))
        self.warn_of_doubts()
        estimates = target(rows.values)
        warn_if_undefined(estimates.mean)
        return Prediction(estimates, rows, self.extrapolated(rows.values))

    def extrapolated(self, rows: Floats) -> Bools:
        """The rows of which the data say little."""
        return self.out_of_range(rows)

    def out_of_range(self, rows: Floats) -> Bools:
        """The rows with some variable outside its range in the sample."""
        sample = self.block.values
        return ((rows < sample.min(axis=0)) | (rows > sample.max(axis=0))).any(axis=1)

    # What plots need.

    @property
    def response_name(self) -> str:
        return " + ".join(self.dataset.response.names)

    @property
    def quantity(self) -> str:
        """What the estimate is called on an axis."""
        return self.response_name

    @property
    def observed(self) -> Floats | None:
        """The responses, if they are on the scale of the estimate."""
        return None

    def curves(self) -> Mapping[str, Target]:
        """What to draw, by its name in a legend."""
        return {"": self.pointwise}

    # The bandwidths.

    @cached_property
    def bandwidth(self) -> Bandwidth:
        return describe(self.model, self.selection)

    @cached_property
    def kernel(self) -> list[Axis]:
        """The product kernel at the selected bandwidths."""
        return product_kernel(self.model.dimensions, self.selection.values)

    @property
    def criterion_name(self) -> str:
        """The criterion to report: that named beside `bws`, that searched, or else the default."""
        criteria, options = self.model.criteria, self.options
        name = self.selection.method
        if options.bws is not None and options.bwmethod is not None:
            name = options.bwmethod
        return name if name in criteria else next(iter(criteria))

    def criterion(self, method: str | None = None) -> float:
        """A criterion at the selected bandwidths, on the sample that was searched."""
        method = method or self.criterion_name
        check_choice("method", method, self.model.criteria)
        criterion = self.model.criterion(method, self.selection.searched)
        return criterion(self.selection.values)[0]

    # Reasons for doubt. Each is a warning, and a note in the summary.

    @property
    def search_doubts(self) -> list[str]:
        """The doubts that choosing the bandwidths raised, which are warned of at once."""
        records = guard_records(self.model, self.selection)
        doubts = [record.note for record in records if record.doubtful]
        if not self.selection.converged:
            doubts.append("The bandwidth search stopped before it converged.")
        return doubts

    def find_doubts(self) -> list[str]:
        """Further reasons to distrust the estimates. A subclass adds its own."""
        return []

    def warn_of_doubts(self) -> list[str]:
        """Warn of `find_doubts` the first time that an estimate is asked for, and return them."""
        return self._warned_doubts

    @cached_property
    def _warned_doubts(self) -> list[str]:
        doubts = self.find_doubts()
        for doubt in doubts:
            warn(doubt)
        return doubts


def warn_if_undefined(values: Floats) -> Floats:
    """Warn if some rows of these estimates hold NaN, and return them as they are."""
    if count := int(np.isnan(values).reshape(len(values), -1).any(axis=1).sum()):
        warn(
            f"The estimate is NaN at {count} of {len(values)} rows: no data lie within the "
            "kernel's reach there, or its positive and negative weights cancel. Widen the "
            "bandwidths, or use the default kernel."
        )
    return values
