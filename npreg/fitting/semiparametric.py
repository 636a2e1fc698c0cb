"""What the fits of models with a linear part share."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from npreg.common import Floats
from npreg.data import Block, Dataset, LinearBlock
from npreg.fitting.model import make_sample
from npreg.fitting.regression import RegressionFit
from npreg.inference.averages import Averages
from npreg.sampling.sample import Sample
from npreg.smoothing.linear_part import Layout


def linear_part(dataset: Dataset) -> LinearBlock:
    """The model matrix of a formula that has one."""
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
    linear_sources = {column for variable in linear.base.variables for column in variable.columns}
    revealed: set[str] = set()  # columns that a smoothed variable shows in full, as log(x) does x
    for variable, values in zip(smoothed.variables, smoothed.values.T, strict=True):
        if len(variable.columns) != 1 or variable.columns[0] not in linear_sources:
            continue
        if len(np.unique(values)) == dataset.frame[variable.columns[0]].nunique():
            revealed.update(variable.columns)
    for name, factors in zip(linear.names, linear.columns, strict=True):
        variables = [linear.base.variables[j] for _, j, _ in factors]
        if all(each.name in smoothed.names or set(each.columns) <= revealed for each in variables):
            raise ValueError(
                f"{name!r} depends only on variables right of the |, so its coefficient is not "
                "identified. Keep it on one side."
            )


def coefficients_as_averages(coefficients: Floats, weights: Floats) -> Averages:
    """Coefficients with these weights [row, coefficient] on the responses, for `of_averages`.

    Unlike an average effect, a coefficient has no spread over the rows to add to its variance.
    """
    return Averages(coefficients, weights, spread=np.zeros_like(weights), undefined=0)


class SemiparametricFit(RegressionFit):
    """A regression with a linear part, in which the kernel smooths only part of each row."""

    homoskedastic_asymptotics = True

    @cached_property
    def _joint(self) -> tuple[Block, Layout]:
        return joint_block(self.dataset)

    @property
    def block(self) -> Block:
        return self._joint[0]

    @property
    def layout(self) -> Layout:
        """Where the linear and the smoothed variables lie in `block`."""
        return self._joint[1]

    @cached_property
    def joint_sample(self) -> Sample:
        """All of `block` and the response, under any clusters that the guards found."""
        sample = make_sample(self.dataset, self.block, self.dataset.response.values)
        clusters = self.sample.clusters
        return sample if clusters is None else sample.with_clusters(clusters)

    def smoothed(self, rows: Floats) -> Floats:
        return rows[:, self.layout.smoothed]
