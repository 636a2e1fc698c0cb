"""The set-up of a local regression, which the kernel and semiparametric regressions share."""

import math
from functools import partial
from typing import Any

import numpy as np

from npreg.bandwidths.rules import RULES_OF_THUMB
from npreg.common import Floats
from npreg.data import Block, Dataset
from npreg.fitting.identification import refuse_collinear
from npreg.fitting.model import Model, make_dimensions, make_sample
from npreg.fitting.options import Options
from npreg.smoothing.criteria import CorrectedAic, LeastSquaresCV
from npreg.smoothing.local import MOST_COLUMNS, Column, polynomial_columns

_UNBOUNDED_BY_DEGREE = {0: "smoothed out", 1: "linear"}


def local_model(
    estimator: str,
    dataset: Dataset,
    options: Options,
    y: Floats,
    columns: tuple[Column, ...],
    **settings: Any,
) -> Model:
    """The regression of the last column of y on `columns`, local in the smoothed variables."""
    if options.bwmethod == "cv.aic" and dataset.clusters is not None:
        raise ValueError("bwmethod='cv.aic' assumes independent rows. With cluster, use 'cv.ls'.")
    block = dataset.parts[0]
    degree = max(len(column.monomial) for column in columns)
    return Model(
        make_sample(dataset, block, y),
        make_dimensions(dataset, block, options),
        criteria={
            "cv.ls": partial(LeastSquaresCV, columns=columns),
            "cv.aic": partial(CorrectedAic, columns=columns),
        },
        rules=RULES_OF_THUMB,
        estimator=estimator,
        dataset=dataset,
        options=options,
        variables=block.variables,
        settings=settings,
        unbounded=_UNBOUNDED_BY_DEGREE.get(degree, "polynomial"),
    )


def local_columns(block: Block, degree: int) -> tuple[Column, ...]:
    """A local polynomial's terms, less powers that a variable's few values cannot tell apart."""
    axes = [k for k, variable in enumerate(block.variables) if variable.kind == "continuous"]
    if (count := math.comb(len(axes) + degree, degree)) > MOST_COLUMNS:
        raise ValueError(
            f"degree={degree} in {len(axes)} continuous variables makes {count:,} local terms; "
            f"the limit is {MOST_COLUMNS}. Lower the degree."
        )
    if degree:
        refuse_collinear(block, axes, "their slopes are unknown")
    columns = polynomial_columns(axes, degree)
    if degree < 2:
        return columns
    distinct = {k: len(np.unique(block.values[:, k])) for k in axes}
    return tuple(
        column
        for column in columns
        if all(column.monomial.count(k) < distinct[k] for k in column.monomial)
    )
