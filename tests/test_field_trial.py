"""The field trial's flags fire on planted bad answers, and not on good ones."""

import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from npreg import krr_impute, npcdens, npcdist, npconmode, npqreg, npreg, npudens, npudist
from validation.field_trial import flags, judges, report
from validation.field_trial.__main__ import main
from validation.field_trial.calls import Call
from validation.field_trial.cases import TAGS, catalogue
from validation.field_trial.flags import Estimate, Flag
from validation.field_trial.runner import run_call
from validation.field_trial.samples import MOST_ROWS, draw_sample

CASES = {case.name: case for case in catalogue()}
GRID = np.linspace(-3, 3, 601)
NORMAL = norm.ppf(np.arange(0.5, 1000) / 1000)
HALF_ZEROS = np.maximum(NORMAL, 0)
BELL = norm.pdf(GRID)
CLASSES = np.repeat(["a", "b"], [700, 300])
OLS = Estimate(0.5, 0.02)

# The kind of flag, the function that raises it, and its arguments for a good and a bad answer.
PLANTED = [
    ("absurd", flags.effect, ("x", Estimate(0.9, 0.1), OLS, 1), ("x", Estimate(-1, 0.1), OLS, 1)),
    ("absurd", flags.effect, ("x", OLS, OLS, 1), ("x", Estimate(np.nan, 0.1), OLS, 1)),
    ("useless", flags.effect, ("x", Estimate(0.5, 0.24), OLS, 1), ("x", Estimate(0.5, 1), OLS, 1)),
    ("useless", flags.effect, ("x", OLS, OLS, 1), ("x", Estimate(0.5, np.nan), OLS, 1)),
    ("wild", flags.held_out_loss, (1.4, 1, "OLS's"), (1.6, 1, "OLS's")),
    ("wild", flags.held_out_loss, (0, 0, "OLS's"), (np.nan, 1, "OLS's")),
    ("wild", flags.classification, (CLASSES, "a", CLASSES, 1000), ("b", "a", CLASSES, 1000)),
    ("overfit", flags.degrees_of_freedom, (40, 100), (60, 100)),
    ("comb", flags.modes, [BELL * (1 + np.sin(40 * GRID) / 50)], [BELL * (1 + np.sin(40 * GRID))]),
    ("failed", flags.modes, [BELL], [BELL * np.nan]),
    (
        "astray",
        flags.distribution,
        (GRID, norm.cdf(GRID), NORMAL),
        (GRID, norm.cdf(GRID / 2), NORMAL),
    ),
    ("astray", flags.distribution, ([0], [0.25], HALF_ZEROS), ([0], [0.75], HALF_ZEROS)),
    ("astray", flags.share_below, (0.9, 1.28, NORMAL, 1000), (0.9, 0.5, NORMAL, 1000)),
    ("astray", flags.share_below, (0.25, 0, HALF_ZEROS, 1000), (0.25, 0.1, HALF_ZEROS, 1000)),
    ("outside", flags.quantile_range, (0.1, [0, 1], HALF_ZEROS), (0.1, [-0.1, 1], HALF_ZEROS)),
    ("outside", flags.quantile_range, (0.9, [9], NORMAL), (0.9, [0.1], -HALF_ZEROS)),
    ("absurd", flags.imputed_mean, (Estimate(5.1, 0.1), 5, 0.1), (Estimate(6, 0.1), 5, 0.1)),
    ("useless", flags.imputed_mean, (Estimate(5, 0.2), 5, 0.1), (Estimate(5, 2), 5, 0.1)),
    ("blind", flags.pvalue, ("x", 0.5, 0.01), ("x", 0.5, 1e-12)),
    ("useless", flags.pvalue, ("x", 0.0025, 1e-12), ("x", np.nan, 0.5)),
    ("slow", flags.duration, [1], [60]),
]


@pytest.mark.parametrize(("kind", "check", "good", "bad"), PLANTED)
def test_a_flag_fires_on_the_bad_answer_only(kind, check, good, bad):
    assert list(check(*good)) == []
    assert [flag.kind for flag in check(*bad)] == [kind]


def test_every_kind_of_flag_is_planted():
    assert {kind for kind, *_ in PLANTED} == set(flags.KINDS)


def test_a_flat_top_is_not_a_comb():
    assert list(flags.modes([0, *[1, 1 - 1e-15] * 50, 0])) == []


def kinds(found):
    return {flag.kind for flag in found}


def test_the_judges_tell_a_sound_bandwidth_from_a_planted_one():
    sample = draw_sample(CASES["engel"])
    model, column = sample.case.model, sample.train["foodexp"]
    conditional_distribution = partial(judges.conditional_distribution, sample, ["income"])
    median = partial(npqreg, tau=[0.5])
    for kind, judge, estimator, formula, good, bad in [
        ("overfit", partial(judges.regression, sample), npreg, model, [100], [0.5]),
        ("comb", partial(judges.density, column), npudens, "~ foodexp", [60], [2]),
        ("astray", partial(judges.density, column), npudens, "~ foodexp", [60], [600]),
        ("astray", partial(judges.distribution, column), npudist, "~ foodexp", [60], [600]),
        ("comb", partial(judges.conditional_density, sample), npcdens, model, [50, 80], [1, 300]),
        ("wild", conditional_distribution, npcdist, model, [30, 60], [30, 5000]),
        ("wild", partial(judges.quantiles, sample, model), median, model, [30, 60], [30, 5000]),
    ]:
        assert kinds(judge(estimator(formula, sample.train, bws=good))) == set()
        assert kind in kinds(judge(estimator(formula, sample.train, bws=bad)))


def test_a_classifier_that_ignores_its_regressors_is_wild():
    sample = draw_sample(CASES["BankWages"])
    for bandwidth, expected in ((1, set()), (1000, {"wild"})):
        fit = npconmode("job ~ education", sample.train, bws=[0, bandwidth])
        assert kinds(judges.classes(sample, fit)) == expected


def test_an_imputation_from_misread_outcomes_is_absurd():
    sample = draw_sample(CASES["engel"])
    deleted = np.arange(len(sample.train)) % 3 == 0
    for factor, expected in ((1, set()), (2, {"absurd", "wild"})):
        survey = sample.train.assign(foodexp=factor * sample.train["foodexp"].mask(deleted))
        fit = krr_impute(sample.case.model, survey)
        assert kinds(judges.imputation(sample, deleted, fit)) == expected


def record_of(summary=lambda: "text", found=()):
    """The record of a call whose summary runs `summary`, and whose judge finds `found`."""
    fit = SimpleNamespace(summary=lambda: SimpleNamespace(as_text=summary))
    return run_call(CASES["engel"], Call("lc", "y ~ x", 10, lambda: fit, lambda fit: found))


def test_a_summary_that_raises_fails_the_trial_and_its_warnings_are_kept():
    def summary():
        warnings.warn("soon gone", DeprecationWarning, stacklevel=1)
        raise ValueError("no\ntable")

    record = record_of(summary)
    assert record.flags == [Flag("failed", "ValueError: no table")]
    assert record.warnings == ["DeprecationWarning: soon gone"]
    assert report.exit_status([record_of(), record]) == 1


def test_a_comb_fails_the_trial_and_a_wild_fit_does_not():
    assert report.exit_status([record_of(found=[Flag("comb", "")])]) == 1
    assert report.exit_status([record_of(found=[Flag("wild", "")])]) == 0


def test_the_catalogue_is_well_formed():
    cases = catalogue()
    assert len(cases) == len(CASES) >= 70
    held_back = [case for case in cases if case.set == "held-back"]
    assert 0.3 < len(held_back) / len(cases) < 0.4
    assert not any(case.quick for case in held_back)
    for part in (held_back, [case for case in cases if case.quick]):
        assert {tag for case in part for tag in case.tags} == set(TAGS)
    assert all(bool(case.unit) == ("panel" in case.tags) for case in cases)


def test_subsampling_and_holding_out_keep_a_panel_whole():
    sample = draw_sample(CASES["wagepan"])
    assert len(sample.train) + len(sample.test) <= MOST_ROWS < len(sample.whole)
    assert not set(sample.train["nr"]) & set(sample.test["nr"])
    assert set(pd.concat([sample.train, sample.test])["nr"].value_counts()) == {8}


def test_the_command_writes_its_table_and_sheets(tmp_path, capsys):
    chosen = ["--only", "engel", "--estimators", "ll", "npudens"]
    assert main([*chosen, "--csv", str(tmp_path / "calls.csv"), "--figures", str(tmp_path)]) == 0
    assert list(pd.read_csv(tmp_path / "calls.csv")["estimator"]) == ["npudens", "npudens", "ll"]
    assert {path.name for path in tmp_path.glob("*.png")} == {"ll-1.png", "npudens-1.png"}
    assert "Calls: 3" in capsys.readouterr().out
