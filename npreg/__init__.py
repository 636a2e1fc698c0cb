"""Nonparametric econometrics on continuous and categorical data."""

from npreg.common import DoubtfulResultWarning
from npreg.engine.sums import TooMuchWork
from npreg.estimators.conditional_density import ConditionalDensityResults, npcdens
from npreg.estimators.conditional_distribution import ConditionalDistributionResults, npcdist
from npreg.estimators.density.model import npudens
from npreg.estimators.density.results import DensityResults, FullMatrixResults
from npreg.estimators.distribution import DistributionResults, npudist
from npreg.estimators.imputation.model import krr_impute
from npreg.estimators.imputation.results import ImputationResults
from npreg.estimators.kernel_sum import npksum
from npreg.estimators.kernels import KernelProperties, kernel_properties
from npreg.estimators.mode import ModeResults, npconmode
from npreg.estimators.partially_linear.model import npplreg
from npreg.estimators.partially_linear.results import PartiallyLinearResults
from npreg.estimators.quantile.model import npqreg
from npreg.estimators.quantile.results import QuantileResults
from npreg.estimators.regression.model import KernelRegressionResults, npreg
from npreg.estimators.significance.model import npsigtest
from npreg.estimators.single_index.model import npindex
from npreg.estimators.single_index.results import SingleIndexResults
from npreg.estimators.smooth_coefficients.model import npscoef
from npreg.estimators.smooth_coefficients.results import SmoothCoefficientResults
from npreg.estimators.specification.model import npcmstest
from npreg.estimators.splines.model import crs
from npreg.estimators.splines.results import SplineResults
from npreg.outputs.bandwidth import Bandwidth
from npreg.outputs.hypothesis import HypothesisTest
from npreg.outputs.margins import Margins
from npreg.outputs.prediction import Prediction, Predictions
from npreg.results.base import Results
from npreg.results.regression import RegressionResults

__version__ = "0.1.0"

__all__ = [
    "Bandwidth",
    "ConditionalDensityResults",
    "ConditionalDistributionResults",
    "DensityResults",
    "DistributionResults",
    "DoubtfulResultWarning",
    "FullMatrixResults",
    "HypothesisTest",
    "ImputationResults",
    "KernelProperties",
    "KernelRegressionResults",
    "Margins",
    "ModeResults",
    "PartiallyLinearResults",
    "Prediction",
    "Predictions",
    "QuantileResults",
    "RegressionResults",
    "Results",
    "SingleIndexResults",
    "SmoothCoefficientResults",
    "SplineResults",
    "TooMuchWork",
    "__version__",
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
