"""Moving the random part of sampling weights out of a smoother and into its response.

When selection depends on the error, so do the weights. The smoother's own weights l then depend
on the errors that they multiply, which random signs on the residuals cannot imitate. With
v = E[w | x] in the sample, the pseudo-response m₀ + (w/v)·(y − m₀) has the population's mean
under the weights v, for any function m₀ of x. So it can be smoothed with weights that depend on
x alone. If w is itself a function of x, then v = w and nothing changes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from npreg.bandwidths.dimensions import Continuous, Dimension, product_kernel, rate
from npreg.bandwidths.search import search
from npreg.common import Floats
from npreg.sampling.resampling import subsample
from npreg.sampling.sample import Sample
from npreg.smoothing.criteria import LeastSquaresCV
from npreg.smoothing.local import Column
from npreg.smoothing.queries import evaluate
from npreg.smoothing.smoother import MEAN, LocalSmoother

# This caps the cost of the search. A v that is too smooth leaves the pseudo-response unbiased
# under the null, where m₀ estimates the mean.
_MOST_SEARCH_ROWS = 2000


def expected_weights(sample: Sample, dimensions: Sequence[Dimension]) -> Floats:
    """E[w | x] at each row, by a cross-validated local constant regression of the weights."""
    # Whatever the fit's kernel, a second-order Gaussian keeps the estimates positive.
    smoothing = [
        Continuous(dimension.column, None, "gaussian", 2, density=False)
        if isinstance(dimension, Continuous)
        else dimension
        for dimension in dimensions
    ]
    regression = replace(sample, y=sample.weights[:, None], weights=np.ones(len(sample)))
    constant = (Column(),)
    selection = search(
        partial(LeastSquaresCV, dimensions=smoothing, columns=constant),
        regression.take(subsample(sample, _MOST_SEARCH_ROWS)),
        rate=rate(smoothing),
        nmulti=None,
        seed=0,
    )
    smoother = LocalSmoother(regression, product_kernel(smoothing, selection.values), constant)
    estimates = evaluate(smoother, sample.x.rows, [MEAN])[:, 0]
    # An average of the weights can fall below the least of them only by rounding.
    return np.maximum(estimates, sample.weights.min())


def with_pseudo_response(sample: Sample, null_fit: Floats, expected: Floats) -> Sample:
    """The sample with weights v, and the response m₀ + (w/v)·(y − m₀)."""
    response = null_fit + sample.weights / expected * (sample.y[:, -1] - null_fit)
    return replace(sample, y=response[:, None], weights=expected / expected.mean())
