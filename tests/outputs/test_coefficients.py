import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.iolib.summary2 import summary_col

from npreg import npreg
from npreg.outputs.coefficients import CoefficientResults, Estimates


class Results(CoefficientResults):
    response_name = "y"

    def __init__(self, *args):
        self.estimates = Estimates(*args)


def ols_and_ours(use_t=True):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=["y", "x", "z"])
    ols = smf.ols("y ~ x + z", data).fit(use_t=use_t)
    df = ols.df_resid if use_t else np.inf
    return ols, Results(ols.params.index, ols.params.values, ols.cov_params().values, df)


@pytest.mark.parametrize("use_t", [True, False])
def test_attributes_equal_those_of_ols(use_t):
    ols, ours = ols_and_ours(use_t)
    for name in ["params", "bse", "tvalues", "pvalues"]:
        pd.testing.assert_series_equal(getattr(ours, name), getattr(ols, name))
    pd.testing.assert_frame_equal(ours.conf_int(0.1), ols.conf_int(0.1))
    pd.testing.assert_frame_equal(ours.cov_params(), ols.cov_params())
    assert list(ours.estimates.table()) == ols.summary().tables[1].data[0][1:]


@pytest.mark.parametrize("use_t", [True, False])
@pytest.mark.parametrize(
    "null", ["x = z", "x = 1, 2 * z = x", ["x", "z"], [0, 1, -1], (np.eye(3)[1:], [0.1, 0.2])]
)
def test_tests_equal_those_of_ols(use_t, null):
    ols, ours = ols_and_ours(use_t)
    assert_allclose(ours.t_test(null).summary_frame(), ols.t_test(null).summary_frame())
    assert str(ours.t_test(null)) == str(ols.t_test(null))
    joint, expected = ours.wald_test(null), ols.wald_test(null, scalar=True)
    assert_allclose([joint.statistic, joint.pvalue], [expected.statistic, expected.pvalue])


def test_each_estimate_keeps_its_own_degrees_of_freedom():
    ours = Results(["a", "b", "c"], np.array([2, 2, np.nan]), np.eye(3), np.array([3, np.inf, 5]))
    assert_allclose(ours.pvalues[:2], [0.139326, 0.0455003], rtol=1e-5)
    assert_allclose(ours.t_test(np.eye(3)).pvalue, ours.pvalues)
    assert_allclose(ours.t_test(np.eye(3)).conf_int(), ours.conf_int())


def test_wald_test_ignores_units_and_repeated_rows():
    ours = Results(["a", "b"], np.array([1e-9, 2e9]), np.diag([1e-18, 1e18]))
    test = ours.wald_test([[1, 0], [0, 1], [2, 0]])
    assert (test.statistic, test.df_denom) == (pytest.approx(5), 2)


def test_zero_standard_errors_raise_no_warning():
    ours = Results(["a", "b"], np.array([2.0, 0.0]), np.zeros((2, 2)), 10)
    assert_allclose(ours.estimates.table()["P>|t|"], [0, np.nan])
    assert ours.t_test([1, 0]).pvalue == ours.wald_test(np.eye(2)).pvalue == 0


def test_a_matrix_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="a column for each"):
        ols_and_ours()[1].t_test([1, 0])


def test_table_packages_set_it_beside_ols():
    import maketables

    ols, ours = ols_and_ours()
    assert "nan" not in summary_col([ols, ours]).as_text()
    ours.rsquared, ours.rsquared_adj, ours.nobs = ols.rsquared, ols.rsquared_adj, 30
    for table in summary_col([ols, ours], stars=True).tables[0], maketables.ETable([ols, ours]).df:
        assert list(table.iloc[:, 0]) == list(table.iloc[:, 1])


@pytest.mark.parametrize(
    ("chained", "listed"),
    [
        ("x = z = 0", "x = z, z = 0"),
        ("-1 == x == -z", "0 - 1 = x, x = 0 - z"),
        ("Intercept = x = 2 * z = 1e-1", "Intercept = x, x = 2 * z, 2 * z = 0.1"),
        (["x = z = 0", "Intercept"], "x = z, z = 0, Intercept"),
    ],
)
def test_a_chain_is_one_restriction_for_each_link(chained, listed):
    ols, ours = ols_and_ours()
    assert_allclose(ours.t_test(chained).tvalue, ols.t_test(listed).tvalue)
    assert_allclose(ours.wald_test(chained).pvalue, ols.wald_test(listed, scalar=True).pvalue)


def test_margins_have_no_r_squared_and_still_make_tables():
    import maketables

    ols = ols_and_ours()[0]
    fit = npreg("y ~ x + z", ols.model.data.frame, regtype="ll", bws=[np.inf, np.inf])
    margins = fit.margins(dydx=True)
    assert fit.rsquared_adj == pytest.approx(ols.rsquared_adj)
    assert "rsquared_adj" in dir(fit)
    assert not hasattr(margins, "rsquared_adj")
    assert all(hasattr(margins, name) for name in dir(margins) if not name.startswith("_"))
    assert f"{margins.params['x']:.4f}" in summary_col([margins]).as_text()
    assert "nan" not in summary_col([ols, margins]).as_text()
    assert f"{margins.params['x']:.3f}" in maketables.ETable([margins]).df.to_string()
