"""Nonparametric econometrics on continuous and categorical data."""

from npreg.common import DoubtfulResultWarning
from npreg.models.conditional import npcdens, npcdist
from npreg.models.density import npudens
from npreg.models.distribution import npudist
from npreg.models.imputation import krr_impute
from npreg.models.kernel_sum import npksum
from npreg.models.kernels import kernel_properties
from npreg.models.mode import npconmode
from npreg.models.partially_linear import npplreg
from npreg.models.quantile import npqreg
from npreg.models.regression import npreg
from npreg.models.significance import npsigtest
from npreg.models.single_index import npindex
from npreg.models.smooth_coefficients import npscoef
from npreg.models.specification import npcmstest
from npreg.models.splines import crs
from npreg.results.bandwidth import Bandwidth

__all__ = [
    "Bandwidth",
    "DoubtfulResultWarning",
    "crs",
    "kernel_properties",
    "krr_impute",
    "npcdens",
    "npcdist",
    "npcmstest",
    "npconmode",
    "npindex",
    "npksum",
    "npplreg",
    "npqreg",
    "npreg",
    "npscoef",
    "npsigtest",
    "npudens",
    "npudist",
]
