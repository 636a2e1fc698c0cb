"""Against the answers of R's np 0.60-20 that `validation/run --record` keeps."""

import json
from pathlib import Path

import pytest

import npreg
from validation.designs import DESIGNS


def recorded(name):
    return json.loads((Path(__file__).parent / "recorded" / f"{name}.json").read_text())


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design.name)
def test_search_ends_no_worse_than_np(design):
    answer = recorded("searches")[design.name]
    estimator, data = getattr(npreg, design.estimator), design.data()
    ours = estimator(design.formula, data, **design.options).criterion(design.bwmethod)
    sign = 1 if design.estimator == "npreg" else -1  # density criteria are maximised
    assert sign * (ours - answer["criterion"]) <= 1e-6 * abs(answer["criterion"])
