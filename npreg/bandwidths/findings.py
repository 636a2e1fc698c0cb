"""What a guard found in the data: a code, which decides both the remedy and the message."""

from dataclasses import dataclass
from enum import StrEnum

CRITICAL_LR = 16.0
"""A likelihood-ratio statistic that fitting noise seldom reaches: four standard errors, squared."""


class Code(StrEnum):
    """The kinds of finding. The values are stored in bandwidth files, so they never change."""

    # Rows that were held out together.
    TIED_REGRESSORS = "tied_regressors"
    TIED_VALUES = "tied_values"
    SPANS = "spans"
    HEAPS = "heaps"
    # Other guards.
    POINT_MASS = "point_mass"
    COMB = "comb"
    FAR_ROWS = "far_rows"
    FEW_NEIGHBOURS = "few_neighbours"
    SHARED_BANDWIDTH = "shared_bandwidth"
    OPTIMUM_PASSED_OVER = "optimum_passed_over"
    # Seen, and left as the caller asked.
    TIES_UNGUARDED = "ties_unguarded"
    FAR_ROWS_UNGUARDED = "far_rows_unguarded"
    UNDERSMOOTHED = "undersmoothed"
    # Found only in files of format version 1.
    TWINS = "twins"
    RULE_OF_THUMB = "rule_of_thumb"
    TIES_SPLIT = "ties_split"
    RAISED_TO_GAP = "raised_to_gap"


@dataclass(frozen=True)
class Finding:
    """One thing that a guard found, with the sample's `axes` it concerns and any `rows` to name."""

    code: Code
    axes: tuple[int, ...] = ()
    rows: tuple[int, ...] = ()
