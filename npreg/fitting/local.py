"""The set-up of a local regression, which the kernel and semiparametric regressions share."""

import math
from functools import partial

import numpy as np

from npreg.bandwidths.rules import RULES_OF_THUMB
from npreg.common import Floats, check_choice, check_count
from npreg.data import Block, Dataset, collinear_columns
from npreg.estimators.regression.plugin import local_linear_plugin
from npreg.fitting.bandwidths import Problem, make_dimensions, make_sample
from npreg.fitting.options import Options
from npreg.smoothing.criteria import CorrectedAic, LeastSquaresCV
from npreg.smoothing.local import MOST_COLUMNS, Column, polynomial_columns

MOST_DEGREE = 6


def local_problem(
    estimator: str, dataset: Dataset, options: Options, y: Floats, columns: tuple[Column, ...]
) -> Problem:
    """The regression of the last column of y on `columns`, local in the smoothed variables."""
    if options.bwmethod == "cv.aic" and dataset.clusters is not None:
        raise ValueError("bwmethod='cv.aic' assumes independent rows. With cluster, use 'cv.ls'.")
    block, criteria = dataset.parts[0], {"cv.ls": LeastSquaresCV, "cv.aic": CorrectedAic}
    degree = max(len(column.monomial) for column in columns)
    return Problem(
        estimator,
        block.variables,
        make_dimensions(dataset, block.variables, block.values, options, density=False),
        make_sample(dataset, block.variables, block.values, y),
        {name: partial(criterion, columns=columns) for name, criterion in criteria.items()},
        RULES_OF_THUMB | ({"plugin": local_linear_plugin} if estimator == "npreg" else {}),
        wide={0: "smoothed out", 1: "linear"}.get(degree, "polynomial"),
    )


def local_degree(options: Options) -> int:
    regtype, degree = options.own["regtype"], options.own.get("degree")
    check_choice("regtype", regtype, (None, "lc", "ll", "lp"))
    if (regtype == "lp") != (degree is not None):
        raise ValueError("degree and regtype='lp' go together: regtype='lp', degree=2.")
    if degree is None:
        return int(regtype == "ll")
    check_count("degree", degree, least=0)
    check_choice("degree", degree, range(MOST_DEGREE + 1))
    return int(degree)


def local_columns(block: Block, options: Options) -> tuple[Column, ...]:
    """The local polynomial's terms, less powers that a variable's few values cannot tell apart."""
    degree = local_degree(options)
    axes = [k for k, variable in enumerate(block.variables) if variable.kind == "continuous"]
    if (count := math.comb(len(axes) + degree, degree)) > MOST_COLUMNS:
        raise ValueError(
            f"degree={degree} in {len(axes)} continuous variables makes {count:,} local terms; "
            f"the limit is {MOST_COLUMNS}. Lower the degree."
        )
    if degree and len(axes) > 1:
        aliased = collinear_columns(block.values[:, axes], [block.names[k] for k in axes])
        if aliased:
            raise ValueError(f"{aliased} are collinear, so their slopes are unknown. Remove one.")
    values = {k: len(np.unique(block.values[:, k])) if degree > 1 else 2 for k in axes}
    columns = polynomial_columns(axes, degree)
    return tuple(c for c in columns if all(c.monomial.count(k) < values[k] for k in c.monomial))
