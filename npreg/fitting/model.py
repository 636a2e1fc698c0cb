"""A call, posed as a problem of choosing bandwidths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npreg.bandwidths.dimensions import Categorical, Continuous, Dimension
from npreg.bandwidths.neighbours import Neighbours
from npreg.bandwidths.selection import Problem
from npreg.common import Floats
from npreg.data import Block, Dataset, Variable
from npreg.engine.points import Points
from npreg.fitting.options import Options
from npreg.sampling.sample import Sample


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(Problem):
    """A `Problem`, with the data, options and names of the call that posed it.

    Attributes
    ----------
    estimator
        The name of the function that was called.
    variables
        The variables that have a bandwidth, one for each dimension.
    settings
        What gives the bandwidths their meaning besides the kernels, such as `regtype`. It is
        stored with them.
    axis_names
        What guards call the axes of the sample or of `regressors`, if not the variables' names.
    unbounded
        What a continuous variable is called when its bandwidth grows without limit.
    """

    estimator: str
    dataset: Dataset
    options: Options
    variables: Sequence[Variable]
    settings: Mapping[str, Any] = field(default_factory=dict)
    axis_names: Sequence[str] = ()
    unbounded: str = "smoothed out"

    @property
    def names(self) -> list[str]:
        """The names of the axes to which findings refer."""
        return list(self.axis_names or (variable.name for variable in self.variables))


def make_sample(dataset: Dataset, block: Block, y: Floats) -> Sample:
    """A block's variables and the columns `y`, under the data set's weights and clusters."""
    points = Points(block.values, [variable.kind == "continuous" for variable in block.variables])
    return Sample(points, y, dataset.weights, dataset.clusters)


def make_dimensions(
    dataset: Dataset, block: Block, options: Options, density: bool = False
) -> list[Dimension]:
    """How each variable is smoothed; `density` if its own probabilities are being estimated."""
    weights = dataset.weights if dataset.weighted else None
    dimensions: list[Dimension] = []
    for variable, column in zip(block.variables, block.values.T, strict=True):
        smoothing = column, weights, options.ckertype, options.ckerorder, density
        if variable.kind != "continuous":
            dimensions.append(_factor_dimension(variable, len(column), options, density))
        elif options.bwtype == "fixed":
            dimensions.append(Continuous(*smoothing))
        else:
            dimensions.append(Neighbours(*smoothing, adaptive=options.bwtype == "adaptive_nn"))
    return dimensions


def _factor_dimension(
    variable: Variable, rows: int, options: Options, density: bool
) -> Categorical:
    """Three kernels go by the name "liracine". The engine tells them apart, as np does."""
    kernel: str
    if variable.kind == "unordered":
        kernel = "uliracine" if options.ukertype == "liracine" else options.ukertype
        return Categorical(kernel, np.arange(len(variable.levels), dtype=float), rows, density)
    kernel = options.okertype or ("racineliyan" if density else "liracine")
    if density and kernel == "liracine":
        kernel = "nliracine"
    return Categorical(kernel, variable.positions, rows, density)
