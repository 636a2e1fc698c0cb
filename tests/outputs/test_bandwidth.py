import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import npreg as package
from npreg import Bandwidth, npindex, npreg, npudens
from tests.stored_cases import CASES, RECORDED, TABLES, fitted_numbers

VERSION_1 = Path(__file__).with_name("bandwidth_version_1.json").read_text()


@pytest.fixture
def data():
    i = np.arange(1, 41)
    table = pd.DataFrame({"x": i / 10, "z": np.cos(3 * i), "g": np.resize(["a", "b", "é"], 40)})
    y = np.sin(2 * table.x) + 0.3 * np.sin(i**2) + (table.g == "b")
    return table.assign(y=y, o=pd.Categorical(i % 4, ordered=True))


def reread(fit):
    return Bandwidth.from_json(fit.bandwidth.to_json())


@pytest.mark.parametrize(
    ("estimator", "formula", "options"),
    [
        (npreg, "y ~ x + g + o", {}),
        (npreg, "y ~ x + z", {"regtype": "lp", "degree": np.int64(2), "bws": [0.5, np.inf]}),
        (npreg, "y ~ x + o", {"ckertype": "quartic", "okertype": "wangvanryzin"}),
        (npreg, "y ~ np.log(x)", {"bwtype": "adaptive_nn", "bwmethod": "cv.aic"}),
        (npreg, "y ~ x", {"undersmooth": True}),
        (npudens, "~ y + g", {"ckerorder": 4, "bwmethod": "silverman"}),
        (npudens, "~ x", {"bounds": {"x": (0, None)}}),
        (npudens, "~ x", {"bounds": {"x": (0, np.inf)}}),
        (npudens, "~ x + y", {"bwmatrix": "covariance"}),
    ],
)
def test_round_trip_gives_the_same_fit(data, estimator, formula, options):
    fit = estimator(formula, data, **options)
    repeated = {name: value for name, value in options.items() if name != "bws"}
    for given in ({}, repeated):
        again = estimator(formula, data, bws=reread(fit), **given)
        np.testing.assert_array_equal(again.fittedvalues, fit.fittedvalues)
        assert again.bandwidth.to_json() == fit.bandwidth.to_json()


def test_a_guards_clusters_are_stored(data):
    tripled = pd.concat([data] * 3)
    fit = npreg("y ~ x", tripled)
    again = npreg("y ~ x", tripled, bws=reread(fit))
    assert again.bandwidth.guards == fit.bandwidth.guards != ()
    np.testing.assert_allclose(again.bse, fit.bse)


def test_a_version_1_file_still_reads(data):
    fit = npreg("y ~ g + x", data, bws=Bandwidth.from_json(VERSION_1.encode()))
    plain = npreg("y ~ x + g", data, bws=[0.25, 0.125], regtype="ll", ckertype="epanechnikov")
    np.testing.assert_allclose(fit.fittedvalues, plain.fittedvalues)
    assert (
        json.loads(Bandwidth.from_json(VERSION_1).to_json())["terms"]
        == json.loads(VERSION_1)["terms"]
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_what_version_1_wrote_opens_whole(case):
    name, estimator, table, formula, _, guards = case
    recorded = json.loads(RECORDED.read_text())[name]
    written, stored = json.loads(recorded["text"]), Bandwidth.from_json(recorded["text"])
    assert written["version"] == 1
    assert [guard.code for guard in stored.guards] == guards
    assert len(stored.notes) == len(written["notes"])
    assert stored.options.items() >= {k: v for k, v in written["options"].items() if v}.items()
    for bws in stored, Bandwidth.from_json(stored.to_json()):
        fit = getattr(package, estimator)(formula, TABLES[table], bws=bws)
        np.testing.assert_allclose(fitted_numbers(fit), recorded["fitted"], rtol=1e-8, atol=1e-12)
        assert (fit.bandwidth.method, fit.bandwidth.notes) == (written["method"], stored.notes)
        assert ("No. Clusters" in fit.summary().as_text()) == ("twins" in guards)
        if "bse" in recorded:
            np.testing.assert_allclose(fit.bse, recorded["bse"], rtol=1e-8)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_version_2_holds_no_prose_or_default_and_repeats_the_summary(case):
    _, estimator, table, formula, options, _ = case
    call = partial(getattr(package, estimator), formula, TABLES[table])
    fit = call(**options)
    stored = json.loads(fit.bandwidth.to_json())
    assert stored["version"] == 2
    assert None not in stored["options"].values()
    assert not any(note in fit.bandwidth.to_json() for note in fit.bandwidth.notes)
    assert call(bws=reread(fit)).summary().as_text() == fit.summary().as_text()


@pytest.mark.parametrize(
    ("chosen", "reused", "word"),
    [
        (partial(npudens, "~ x"), partial(npudens, "~ x", bwmatrix="covariance"), "bwmatrix"),
        (partial(npreg, "y ~ x"), partial(npudens, "~ x", bwmatrix="covariance"), "bwmatrix"),
        (partial(npudens, "~ x", bwmatrix="covariance"), partial(npreg, "y ~ x"), "bwmatrix"),
        (partial(npudens, "~ x"), partial(npudens, "~ x", bounds={"x": (0, 9)}), "bounds"),
        (partial(npindex, "y ~ x + z"), partial(npindex, "y ~ x + z", beta=[1, 9]), "beta"),
    ],
)
def test_stored_numbers_are_not_given_another_meaning(data, chosen, reused, word):
    with pytest.raises(ValueError, match=word):
        reused(data, bws=reread(chosen(data)))


@pytest.mark.parametrize(
    "bounds", [[0, 1], "x", {"x": 3}, {"x": ["a", 1]}, {"x": [2, 1]}, {"q": [0, 1]}]
)
def test_edited_bounds_are_checked_like_typed_ones(data, bounds):
    stored = json.loads(npudens("~ x", data).bandwidth.to_json())
    stored["options"]["bounds"] = bounds
    with pytest.raises((TypeError, ValueError), match="bounds"):
        npudens("~ x", data, bws=Bandwidth.from_json(json.dumps(stored)))


@pytest.mark.parametrize(
    "guard",
    [{"code": "other"}, {"terms": []}, {"terms": ["x", "x"]}, {"terms": "x"}, {"terms": ["q"]}],
)
def test_edited_guards_are_refused(data, guard):
    stored = json.loads(npreg("y ~ x", pd.concat([data] * 3)).bandwidth.to_json())
    stored["guards"][0] |= guard
    with pytest.raises(ValueError, match=r"to_json wrote|A guard in bws"):
        npreg("y ~ x", data, bws=Bandwidth.from_json(json.dumps(stored)))


def edited(term=None, **changes):
    stored = json.loads(VERSION_1)
    stored["terms"][1] |= term or {}
    return json.dumps(stored | changes)


MALFORMED = {
    "empty": "",
    "cut short": VERSION_1[:200],
    "a list": "[]",
    "not text": None,
    "not UTF-8": b"\xff\xfe\xfd",
    "nested": "[" * 100_000,
    "format": edited(format="other"),
    "no terms": edited(terms=[]),
    "term twice": edited({"name": "x"}),
    "unknown field": edited({"colour": "red"}),
    "text value": edited({"value": "0.1"}),
    "true value": edited({"value": True}),
    "NaN value": edited({"value": float("nan")}),
    "huge value": edited({"value": 10**400}),
    "text levels": edited({"levels": "abé"}),
    "text flag": edited(converged="false"),
    "text notes": edited(notes="none"),
    "listed options": edited(options=[]),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_text_is_refused(fault):
    with pytest.raises(ValueError, match=r"not text that Bandwidth\.to_json wrote"):
        Bandwidth.from_json(MALFORMED[fault])


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="version 3; upgrade"):
        Bandwidth.from_json(edited(version=3))


def test_stored_numbers_and_options_are_checked_like_typed_ones(data):
    with pytest.raises(ValueError, match="bandwidth of 'g'"):
        npreg("y ~ x + g", data, bws=Bandwidth.from_json(edited({"value": 0.9})))
    with pytest.raises(ValueError, match="ckertype"):
        npreg("y ~ x + g", data, bws=Bandwidth.from_json(edited(options={"ckertype": "cosine"})))


@pytest.mark.parametrize(
    ("formula", "columns", "message"),
    [
        ("y ~ z + g", {}, "holds bandwidths for"),
        ("y ~ x", {}, "holds bandwidths for"),
        ("y ~ x + g", {"g": lambda d: d.z}, "'g' is unordered, but here it is continuous"),
        ("y ~ x + g", {"g": lambda d: d.o}, "'g' is unordered, but here it is ordered"),
        ("y ~ x + g", {"g": lambda d: d.g.replace("b", "c")}, "'g' has the levels"),
    ],
)
def test_other_variables_kinds_and_levels_are_refused(data, formula, columns, message):
    with pytest.raises(ValueError, match=message):
        npreg(formula, data.assign(**columns), bws=Bandwidth.from_json(VERSION_1))


def test_level_order_matters_only_for_ordered_factors(data):
    bws = reread(npreg("y ~ g + o", data))
    npreg("y ~ g + o", data.assign(g=pd.Categorical(data.g, ["é", "a", "b"])), bws=bws)
    npreg("y ~ g + o", data.assign(o=pd.Categorical(data.o.astype(float), ordered=True)), bws=bws)
    with pytest.raises(ValueError, match="'o' has the levels"):
        npreg("y ~ g + o", data.assign(o=data.o.cat.reorder_categories([1, 0, 2, 3])), bws=bws)


@pytest.mark.parametrize(
    "option",
    [
        {"regtype": "ll"},
        {"ckertype": "uniform"},
        {"ckerorder": 4},
        {"bwtype": "adaptive_nn"},
        {"okertype": "wangvanryzin"},
    ],
)
def test_options_that_conflict_with_the_defaults_used_are_refused(data, option):
    bws = reread(npreg("y ~ x + o", data))
    npreg("y ~ x + o", data, bws=bws, regtype="lc", okertype="liracine")
    with pytest.raises(ValueError, match=f"but bws was chosen with {next(iter(option))}="):
        npreg("y ~ x + o", data, bws=bws, **option)
