"""Against the answers of R's np 0.60-20 that `validation/run --record` keeps."""

import json
from pathlib import Path

import numpy as np
import pytest

import npreg
from validation.designs import DESIGNS, MODELS, mixed_sample


def recorded(name):
    return json.loads((Path(__file__).parent / "recorded" / f"{name}.json").read_text())


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design.name)
def test_search_ends_no_worse_than_np(design):
    answer = recorded("searches")[design.name]
    estimator, data = getattr(npreg, design.estimator), design.data()
    fit = estimator(design.formula, data, **design.options)
    ours = fit.criterion(design.bwmethod)
    assert not fit.bandwidth.guards
    sign = 1 if design.estimator == "npreg" else -1  # density criteria are maximised
    assert sign * (ours - answer["criterion"]) <= 1e-6 * abs(answer["criterion"])


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design.name)
def test_criterion_at_np_optimum(design):
    answer = recorded("searches")[design.name]
    estimator = getattr(npreg, design.estimator)
    fit = estimator(design.formula, design.data(), bws=answer["bws"], **design.options)
    assert fit.criterion() == pytest.approx(answer["criterion"], rel=1e-9, abs=0)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_estimates_at_given_bandwidths(model):
    fit = getattr(npreg, model.estimator)(model.formula, mixed_sample(), **model.options)
    for name, theirs in recorded("estimates")[model.name].items():
        ours = (fit.gradients if name == "gradients" else fit.fittedvalues)[: len(theirs)]
        if model.estimator == "npconmode":
            assert ours.tolist() == theirs
        else:
            assert np.abs(ours.to_numpy() - theirs).max() <= model.tolerance * np.abs(theirs).max()
