"""A formula and a table in, typed arrays out, with the encoding replayed on new rows."""

from npreg.data.blocks import Block, Variable
from npreg.data.by_term import by_term, numbers_by_term
from npreg.data.dataset import Dataset, build_dataset, grouping
from npreg.data.formulas import linear_constraints
from npreg.data.limits import MAX_LEVELS, MAX_LINEAR_CELLS, MAX_ROWS, MAX_VARIABLES
from npreg.data.linear import LinearBlock, collinear_columns
from npreg.data.new_rows import NewRows
from npreg.data.tables import aligned, as_frame

__all__ = [
    "MAX_LEVELS",
    "MAX_LINEAR_CELLS",
    "MAX_ROWS",
    "MAX_VARIABLES",
    "Block",
    "Dataset",
    "LinearBlock",
    "NewRows",
    "Variable",
    "aligned",
    "as_frame",
    "build_dataset",
    "by_term",
    "collinear_columns",
    "grouping",
    "linear_constraints",
    "numbers_by_term",
]
