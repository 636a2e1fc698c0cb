"""What users meet in `help()`, an editor and tab completion."""

import inspect
import re
import typing
from importlib.metadata import version

import numpy as np
import pandas as pd
import pyarrow
import pytest

import npreg
from npreg import rbridge
from tests.frozen_outputs import DATA, MODELS

PUBLIC = [getattr(module, name) for module in (npreg, rbridge) for name in module.__all__]
FUNCTIONS = [each for each in PUBLIC if inspect.isfunction(each)]
RESULTS = [each for each in PUBLIC if inspect.isclass(each) and each.__name__.endswith("Results")]
CALLS = {estimator: (formula, given) for estimator, formula, _, given in MODELS.values()}


def name_of(each):
    return each.__name__


def choices(annotation):
    """The values of every `Literal` in an annotation."""
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


@pytest.mark.parametrize("function", FUNCTIONS, ids=name_of)
def test_every_parameter_is_named_typed_and_documented(function):
    text = inspect.getdoc(function)
    for section in ("Parameters", "Returns", "References", "Examples"):
        assert f"\n{section}\n{'-' * len(section)}\n" in text
    listed = text.partition("----------\n")[2].partition("\nReturns\n")[0]
    documented = re.findall(r"\w+", " ".join(re.findall(r"(?m)^\S.*", listed)))
    parameters = inspect.signature(function).parameters
    assert sorted(documented) == sorted(parameters)
    for parameter in parameters.values():
        assert parameter.annotation is not parameter.empty
        # R's variables are the only keywords that a caller makes up.
        assert parameter.kind is not parameter.VAR_KEYWORD or parameter.name == "values"


@pytest.mark.parametrize("estimator", CALLS)
def test_the_choices_shown_are_those_that_are_checked(estimator):
    function, (formula, _) = getattr(npreg, estimator), CALLS[estimator]
    for name, parameter in inspect.signature(function).parameters.items():
        shown = choices(parameter.annotation)
        if not shown or name in ("bwtype", "ckerorder"):  # these are checked in two steps
            continue
        needs = {"cov_type": "bootstrap"} if name == "bootstrap" else {}
        with pytest.raises(ValueError, match=name) as error:
            function(formula, DATA, **{name: "?"}, **needs)
        assert set(re.findall(r"['\"]([^'\"]+)['\"]", str(error.value))) - {"?"} == set(shown)


@pytest.mark.parametrize("results", RESULTS, ids=name_of)
def test_results_have_at_most_four_of_our_classes_in_their_ancestry(results):
    assert sum(each.__module__.startswith("npreg") for each in results.__mro__) <= 4


@pytest.mark.parametrize("estimator", CALLS)
def test_completion_offers_only_documented_members(estimator):
    formula, given = CALLS[estimator]
    fit = getattr(npreg, estimator)(formula, DATA, **given)
    fit.summary()
    assert type(fit) in RESULTS
    offered = [name for name in dir(fit) if not name.startswith("_")]
    assert [name for name in offered if not inspect.getdoc(getattr(type(fit), name))] == []
    assert not {"block", "dataset", "options", "kernel", "smoother"} & set(offered)


def test_version():
    assert npreg.__version__ == version("npreg")


@pytest.mark.parametrize("bws", [{2, 1}, b"ab", pd.DataFrame([[0.5, 0.2]], columns=[1, 2])])
def test_values_without_an_order_of_terms_are_refused(bws):
    with pytest.raises((TypeError, ValueError), match="bws"):
        npreg.npreg("y ~ x + z", DATA, bws=bws)


@pytest.mark.parametrize("bws", [(1, 2), np.array([1, 2]), pyarrow.array([1, 2]), {"z": 2, "x": 1}])
def test_any_sequence_or_dict_gives_values_by_term(bws):
    assert npreg.npreg("y ~ x + z", DATA, bws=bws).bandwidth.values.tolist() == [1, 2]


@pytest.mark.parametrize("option", ["seed", "guards", "cov_type", "n_jobs"])
def test_none_is_refused_where_it_is_not_the_default(option):
    with pytest.raises(ValueError, match=option):
        npreg.npreg("y ~ x", DATA, **{option: None})
