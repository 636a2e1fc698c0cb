"""Product-kernel densities f̂(x) = Σ w_j·K(x, X_j)/(n·Πh), and their two criteria."""

import math

import numpy as np

from npreg.common import Floats
from npreg.engine.axes import Kernel, Smooth
from npreg.engine.sums import Pairs, Sums
from npreg.methods.criterion import Criterion, Evaluation
from npreg.methods.dimensions import is_continuous, product_kernel
from npreg.methods.sample import Sample

LOG_FLOOR = math.log(np.finfo(float).tiny)  # what np counts for a density of 0 or less


def volume(kernel: Kernel) -> float:
    """Πh over the continuous axes."""
    return math.prod(axis.bandwidth for axis in kernel if isinstance(axis, Smooth))


def density_at(sample: Sample, kernel: Kernel, rows: Floats) -> Floats:
    sums = Sums(sample.at(rows), kernel, sample.weights[:, None])
    return sums.absolute[:, 0] / (len(sample) * volume(kernel))


def density_variance(sample: Sample, kernel: Kernel, rows: Floats) -> Floats:
    """The sample variance of the kernel terms, over n: Σ w²·(K/Πh − f̂)²/(n(n − 1))."""
    pairs, n, squares = sample.at(rows), len(sample), sample.weights[:, None] ** 2
    first = Sums(pairs, kernel, squares).absolute[:, 0] / volume(kernel)
    second = Sums(pairs, [axis.squared() for axis in kernel], squares).absolute[:, 0]
    density = density_at(sample, kernel, rows)
    total = second / volume(kernel) ** 2 - 2 * density * first + density**2 * squares.sum()
    return np.maximum(total, 0.0) / (n * (n - 1))


class LikelihoodCV(Criterion):
    """Σ log f̂₋ᵢ(X_i), to be maximised."""

    maximise = True

    def _log_densities(self, values: Floats) -> tuple[Sums, Floats]:
        sample, kernel = self.sample, product_kernel(self.dimensions, values)
        sums = Sums(sample.held_out, kernel, sample.weights[:, None])
        ratio = sums.values[:, 0] / sample.held_out_weight
        logs = np.log(ratio, out=np.full(len(ratio), np.nan), where=ratio > 0)
        return sums, logs + sums.log_scale - math.log(volume(kernel))

    def __call__(self, values: Floats) -> Evaluation:
        sums, logs = self._log_densities(values)
        weights, counted = self.sample.weights, logs > LOG_FLOOR

        def gradient() -> Floats:
            shares = np.divide(weights, sums.values[:, 0], out=np.zeros(len(logs)), where=counted)
            by_volume = is_continuous(self.dimensions) * (weights @ counted)
            return sums.gradient(shares[:, None]) - by_volume

        return float(weights @ np.fmax(logs, LOG_FLOOR)), gradient

    def unit(self, value: float) -> float:
        return len(self.sample)

    def row_losses(self, values: Floats) -> Floats:
        return -np.fmax(self._log_densities(values)[1], LOG_FLOOR)


class IntegratedSquareCV(Criterion):
    """(2/n)·Σ f̂₋ᵢ(X_i) − ∫f̂², to be maximised: the negative of the textbook criterion."""

    maximise = True

    def __call__(self, values: Floats) -> Evaluation:
        sample, n = self.sample, len(self.sample)
        weights, kernel = sample.weights[:, None], product_kernel(self.dimensions, values)
        convolved = product_kernel(self.dimensions, values, "convolution")
        parts = [
            (Sums(sample.held_out, kernel, weights), 2 / (n * sample.held_out_weight)),
            (Sums(Pairs(sample.x, sample.x), convolved, weights), -1 / n**2),
        ]
        scale = sample.weights / volume(kernel)
        terms = [(sums, (share * scale * np.exp(sums.log_scale))[:, None]) for sums, share in parts]
        value = sum(float(np.vdot(adjoint, sums.values)) for sums, adjoint in terms)

        def gradient() -> Floats:
            by_sums = sum(sums.gradient(adjoint) for sums, adjoint in terms)
            return by_sums - value * is_continuous(self.dimensions)

        return value, gradient
