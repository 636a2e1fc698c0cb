"""Nonparametric econometrics on continuous and categorical data."""

from npreg.common import DoubtfulResultWarning
from npreg.estimators.conditional import npcdens, npcdist
from npreg.estimators.density.model import npudens
from npreg.estimators.distribution import npudist
from npreg.estimators.imputation.model import krr_impute
from npreg.estimators.kernel_sum import npksum
from npreg.estimators.kernels import kernel_properties
from npreg.estimators.mode import npconmode
from npreg.estimators.partially_linear.model import npplreg
from npreg.estimators.quantile import npqreg
from npreg.estimators.regression.model import npreg
from npreg.estimators.significance.model import npsigtest
from npreg.estimators.single_index.model import npindex
from npreg.estimators.smooth_coefficients.model import npscoef
from npreg.estimators.specification.model import npcmstest
from npreg.estimators.splines.model import crs
from npreg.outputs.bandwidth import Bandwidth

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
