"""What the results of the semiparametric models and the splines share."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from npreg.common import Bools, Floats, Ints, chosen_names
from npreg.data import Block, Dataset, LinearBlock
from npreg.fitting.bandwidths import make_sample
from npreg.inference.averages import Averages
from npreg.inference.sandwich import ConstantVariance
from npreg.inference.smoothers import SmootherInference
from npreg.outputs.prediction import Pointwise, Prediction, Predictions
from npreg.results.base import KernelResults
from npreg.results.regression import SmootherResults
from npreg.sampling.sample import Sample
from npreg.smoothing.linear_part import Layout
from npreg.smoothing.queries import Query


def linear_part(dataset: Dataset) -> LinearBlock:
    assert dataset.linear is not None
    return dataset.linear


def joint_block(dataset: Dataset) -> tuple[Block, Layout]:
    """The linear part's variables followed by the smoothed ones, and where each part lies."""
    linear = linear_part(dataset)
    block = linear.base.joined(dataset.parts[0]) if dataset.parts else linear.base
    smoothed = [block.names.index(name) for part in dataset.parts for name in part.names]
    return block, Layout(linear.expand, len(linear.base.names), smoothed, len(block.names))


def check_identified(dataset: Dataset) -> None:
    """Refuse a linear column that is a function of the smoothed variables alone."""
    linear, smoothed = linear_part(dataset), dataset.parts[0]
    shared = {column for v in linear.base.variables for column in v.columns}
    sources = {  # the columns that a smoothed variable reveals in full, as log(x) does x
        v.columns[0]
        for v, values in zip(smoothed.variables, smoothed.values.T, strict=True)
        if len(v.columns) == 1
        and v.columns[0] in shared
        and len(np.unique(values)) == dataset.frame[v.columns[0]].nunique()
    }
    for name, pieces in zip(linear.names, linear.columns, strict=True):
        variables = [linear.base.variables[j] for _, j, _ in pieces]
        if all(v.name in smoothed.names or set(v.columns) <= sources for v in variables):
            raise ValueError(
                f"{name!r} depends only on variables right of the |, so its coefficient is not "
                "identified. Keep it on one side."
            )


def coefficient_averages(smoother: Any, rows: Ints | None) -> Averages:
    """A smoother's coefficients, in the form that `SmootherInference.of_averages` takes."""
    fit = getattr(smoother, "plain", smoother)
    return Averages(fit.coefficients, fit.influence, np.zeros_like(fit.influence), 0)


class StructuredResults(SmootherResults):
    """A regression in which a kernel smooths only part of each row.

    With `cov_type="asymptotic"`, errors have one variance and there is no bias correction.
    """

    @cached_property
    def _plain(self) -> SmootherInference:
        if self.options.cov_type == "asymptotic":
            return SmootherInference(
                ConstantVariance(self.smoother), "robust", self.options.resampler
            )
        return super()._plain


class SemiparametricResults(StructuredResults):
    """A regression with a linear part. `params` are its coefficients."""

    @cached_property
    def _joint(self) -> tuple[Block, Layout]:
        return joint_block(self.dataset)

    @property
    def block(self) -> Block:
        return self._joint[0]

    @property
    def layout(self) -> Layout:
        return self._joint[1]

    @cached_property
    def _joint_sample(self) -> Sample:
        dataset, block = self.dataset, self.block
        sample = make_sample(dataset, block.variables, block.values, dataset.response.values)
        clusters = self._clusters
        return sample if clusters is None else sample.with_clusters(clusters)

    def _smoothed(self, rows: Floats) -> Floats:
        return rows[:, self.layout.smoothed]

    def _output(self, output: int, rows: Floats) -> Pointwise:
        return self._intervals(Query(rows, output))

    def _by_output(
        self,
        outputs: dict[str, int],
        terms: str | Sequence[str] | None,
        encoded: tuple[Floats, pd.Index, Bools],
    ) -> Predictions:
        """Intervals for the chosen ones among the smoother's named outputs."""
        parts: dict[object, Prediction] = {}
        for name in chosen_names("terms", terms, list(outputs)):
            parts[name] = self._prediction(partial(self._output, outputs[name]), *encoded)
        return Predictions("term", parts)

    def _tables(self, alpha: float) -> list[pd.DataFrame]:
        return [self.estimates.table(alpha), *KernelResults._tables(self, alpha)]

    def _effect_notes(self) -> list[str]:
        return []
