"""Every estimator's outputs under each covariance and design, beside those that were recorded.

They show that a change meant to keep every number has kept it. They say nothing of whether the
numbers are right.

    python -m tests.frozen_outputs            compare all of them to 1e-10, and the summaries' text
    python -m tests.frozen_outputs index lc   only the cases with one of these in their names
    python -m tests.frozen_outputs --record   after a deliberate change

Searches end at slightly different points on different processors, so record before you start.
`test_frozen_outputs.py` compares only what holds on any machine.
"""

import gzip
import json
import sys
import warnings
from dataclasses import astuple, dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import npreg

RECORDED = Path(__file__).parent / "recorded" / "frozen_outputs.json.gz"
TOLERANCE = 1e-10
ROWS = 160


def _table():
    rng = np.random.default_rng(2027)
    school = np.arange(ROWS) // 4
    data = pd.DataFrame({"x": rng.uniform(0.5, 3, ROWS), "z": rng.normal(size=ROWS)})
    data["g"] = rng.choice(["a", "b", "c"], ROWS)
    data["o"] = pd.Categorical(rng.integers(0, 3, ROWS), ordered=True)
    data["school"], data["w"] = school, rng.uniform(0.5, 2, ROWS)
    noise = 0.3 * rng.normal(size=ROWS) + 0.15 * rng.normal(size=ROWS // 4)[school]
    data["y"] = np.sin(2 * data.x) + 0.5 * data.z + 0.4 * (data.g == "b") + noise
    data["d"] = 1 * (data.x - data.z + rng.logistic(size=ROWS) / 2 > 1.7)
    data["band"] = pd.cut(data.y, [-9, -0.5, 0.5, 9], labels=["low", "middle", "high"])
    data["hours"] = data.y.clip(0)
    data["answer"] = data.y.where(rng.random(ROWS) < 0.5 + data.x / 8)
    data["size"] = data.x.to_numpy()[4 * school]
    data["score"] = data["size"] + rng.normal(size=ROWS // 4)[school] + noise / 2
    data["time"] = np.arange(ROWS)
    data["series"] = np.convolve(rng.normal(size=ROWS + 19), 0.9 ** np.arange(20), "valid") + data.z
    return data.set_axis([f"row {k}" for k in range(ROWS)])


DATA = _table()
NEW = DATA.iloc[[3, 50, 90, 120]].assign(
    x=[0.8, 1.5, np.nan, 3.2], z=[0.1, -1, np.nan, 0.5], y=[0.2, 0, np.nan, 1]
)

_BOOTSTRAP = {"cov_type": "bootstrap", "nboot": 19}
DESIGNS = {
    "robust": {},
    "asymptotic": {"cov_type": "asymptotic"},
    "wild": _BOOTSTRAP,
    "pairs": {**_BOOTSTRAP, "bootstrap": "pairs"},
    "block": {**_BOOTSTRAP, "bootstrap": "block"},
    "weights": {"weights": "w"},
    "weights, asymptotic": {"weights": "w", "cov_type": "asymptotic"},
    "clusters": {"cluster": "school"},
    "both": {"weights": "w", "cluster": "school"},
    "both, wild": {"weights": "w", "cluster": "school", **_BOOTSTRAP},
    "both, pairs": {"weights": "w", "cluster": "school", **_BOOTSTRAP, "bootstrap": "pairs"},
}
SEARCHED_DESIGNS = ("robust", "weights", "clusters")

# The estimator, its formula and options, and the options that take the place of a search.
MODELS = {
    "lc": ("npreg", "y ~ x + z + g", {}, {"bws": [0.3, 0.6, 0.2]}),
    "ll": ("npreg", "y ~ log(x) + z + o", {"regtype": "ll"}, {"bws": [0.2, 1.5, 0.5]}),
    "density": ("npudens", "~ y + o", {}, {"bws": [0.3, 0.2]}),
    "distribution": ("npudist", "~ y + x", {}, {"bws": [0.2, 0.2]}),
    "conditional": ("npcdens", "y ~ x + g", {}, {"bws": [0.3, 0.3, 0.2]}),
    "conditional cdf": ("npcdist", "y ~ x + g", {}, {"bws": [0.2, 0.3, 0.2]}),
    "quantiles": ("npqreg", "y ~ x + g", {"tau": [0.75, 0.25]}, {"bws": [0.2, 0.3, 0.2]}),
    "mode": ("npconmode", "band ~ x + z", {}, {"bws": [0.05, 0.3, 0.6]}),
    "partially linear": ("npplreg", "y ~ z + g | x", {}, {"bws": [[0.2], [0.3], [0.3], [0.4]]}),
    "varying": ("npscoef", "y ~ z + d | x", {}, {"bws": [0.3]}),
    "index": ("npindex", "y ~ z + x + g", {}, {"bws": [0.3], "beta": [1, -1.5, 0.8, 0]}),
    "binary": (
        "npindex",
        "d ~ x + z",
        {"method": "kleinspady"},
        {"bws": [0.3], "beta": [1, -1]},
    ),
    "spline": ("crs", "y ~ x + z + g", {}, {"bws": [0.3], "degree": [3, 1], "segments": [2, 1]}),
}
# Other options, and data on which guards act.
OTHERS = [
    ("npreg", "y ~ x + I(x**2) + g", {"regtype": "lp", "degree": 2, "ckertype": "quartic"}),
    ("npreg", "y ~ x + g", {"bwtype": "adaptive_nn", "undersmooth": True}),
    ("npreg", "y ~ x", {"ckerorder": 4, "bwmethod": "cv.aic", "nmulti": 2}),
    ("npreg", "y ~ x", {"regtype": "ll", "bwmethod": "plugin"}),
    ("npreg", "score ~ size", {}),
    ("npreg", "score ~ size", {"guards": False}),
    ("npreg", "series ~ time", {"regtype": "ll"}),
    ("npreg", "y ~ hours + g", {"ukertype": "liracine", "bws": [0.02, 0.5]}),
    ("npudens", "~ y + z", {"bwmatrix": "covariance"}),
    ("npudens", "~ x", {"bounds": {"x": (0.5, None)}, "bwmethod": "cv.ls"}),
    ("npudens", "~ hours", {}),
    ("npudens", "~ y", {"bwtype": "generalized_nn"}),
    ("npudens", "~ y", {"bwtype": "adaptive_nn", "bws": [30]}),
    ("npudist", "~ hours", {"bwmethod": "normal-reference"}),
    ("npcdens", "y + o ~ x", {"okertype": "wangvanryzin"}),
    ("npqreg", "hours ~ x", {"tau": 0.4}),
    ("npqreg", "y ~ x", {"tau": [0.3, 0.6], "ckerorder": 4}),
    ("npplreg", "series ~ z | time", {}),
    ("npplreg", "y ~ z | x", {"regtype": "ll", "guards": False}),
    ("npscoef", "y ~ z | x + g", {"ckertype": "epanechnikov"}),
    ("npindex", "y ~ z + x", {"bws": 0.3}),
    ("npindex", "y ~ z + x", {"beta": {"z": 1, "x": -1}}),
    ("crs", "y ~ x + z + g", {"kernel": False, "basis": "tensor", "knots": "uniform"}),
    ("crs", "score ~ size + hours", {}),
    ("krr_impute", "answer ~ x + z + g", {}),
    ("krr_impute", "answer ~ x + z", {"method": "published"}),
    ("krr_impute", "answer ~ x + o", {"weights": "w", "cluster": "school", "by": "g"}),
]


@dataclass(frozen=True)
class Case:
    """A call. It is `exact` if nothing in it iterates to a tolerance."""

    name: str
    estimator: str
    formula: str
    options: dict = field(default_factory=dict)
    exact: bool = False

    def outputs(self):
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always", UserWarning)
            found = dict(self._outputs())
        messages = {str(each.message) for each in raised if issubclass(each.category, UserWarning)}
        return {"warnings": "\n".join(sorted(messages)), **found}

    def _outputs(self):
        if self.estimator == "npcmstest":
            model = smf.wls("y ~ x + z", DATA, weights=DATA.get(self.options.get("weights"), 1.0))
            result = npreg.npcmstest(model.fit(), self.formula, DATA, nboot=49, **self.options)
        elif self.estimator == "npsigtest":
            result = npreg.npsigtest(npreg.npreg(self.formula, DATA, **self.options), nboot=49)
        else:
            result = getattr(npreg, self.estimator)(self.formula, DATA, **self.options)
        if self.estimator == "npksum":
            yield "sums", _plain(result)
            return
        for name, read in READINGS.items():
            if hasattr(type(result), name.split()[0]):
                try:
                    yield name, _plain(read(result))
                except ValueError:
                    yield name, "refused"


def _cases():
    for name, (estimator, formula, options, fixed) in MODELS.items():
        for design, chosen in DESIGNS.items():
            searches = estimator == "npindex" and chosen.get("bootstrap") in ("pairs", "block")
            given = options | fixed | chosen
            yield Case(f"{name}, {design}", estimator, formula, given, exact=not searches)
        for design in SEARCHED_DESIGNS:
            yield Case(f"{name}, {design}, searched", estimator, formula, options | DESIGNS[design])
    for estimator, formula, options in OTHERS:
        yield Case(f"{estimator} {formula} {options}", estimator, formula, options)
    for design in ("robust", "weights", "clusters", "both"):
        for test in ("npsigtest", "npcmstest"):
            options = {"bws": [0.3, 0.6, 0.2], **DESIGNS[design]}
            yield Case(f"{test}, {design}", test, "y ~ x + z + g", options)
    sums = {"bws": {"x": 0.3, "g": 0.2}, "values": ["y", "z"], "weights": "w"}
    for k, more in enumerate([{"at": NEW, "operator": {"x": "integral"}}, {"leave_one_out": True}]):
        yield Case(f"sums {k}", "npksum", "~ x + g", sums | more, exact=True)


def _plots(result):
    if hasattr(result, "variance_table"):
        return result.plot_data()
    frames = [result.plot_data(points=4)]
    kinds = ("fit", "gradient", "contour", "criterion", "residuals", "heatmap", "fan", "link")
    for kind in kinds:
        try:
            frames.append(result.plot_data(kind, points=4).iloc[:24])
        except ValueError:
            frames.append("refused")
    return frames


def _with_new(method, *arguments):
    """Unconditional densities take no rows in `quantile` and `sample`."""

    def read(result):
        new = {"new": NEW} if hasattr(result, "gradients") else {}
        return getattr(result, method)(*arguments, **new)

    return read


def _attributes(*names):
    return {name: lambda result, name=name: getattr(result, name) for name in names}


def _calls(*names):
    return {name: lambda result, name=name: getattr(result, name)() for name in names}


def _at_new(*names):
    return {name: lambda result, name=name: getattr(result, name)(NEW) for name in names}


# The first word of each is the attribute that a result must have for it to be read.
READINGS = {
    **_attributes("params", "bse", "pvalues", "rsquared", "rsquared_adj", "df_model", "llf"),
    **_attributes("fittedvalues", "resid", "gradients", "coefficients", "index_values", "imse"),
    **_attributes("local_size", "accuracy", "mcfadden", "bandwidth_matrix", "knots", "bandwidth"),
    **_attributes("imputed", "response_weights", "beta", "degree", "segments"),
    **_calls("conf_int", "cov_params", "criterion", "criteria", "confusion_matrix"),
    **_calls("classification", "variance_table", "variance_components", "balance_table"),
    **_calls("summary_frame", "get_margeff", "summary"),
    **_at_new("predict", "get_prediction", "get_gradients", "get_coefficients", "predict_proba"),
    **_at_new("cdf", "ecdf", "bias", "variance"),
    "smoother_weights": lambda result: result.smoother_weights(NEW).iloc[:, :5],
    "get_prediction band": lambda result: result.get_prediction(NEW).summary_frame(uniform=True),
    "margins": lambda result: result.margins(at={"x": [1, 2]}, over=DATA.d),
    "margins of slopes": lambda result: result.margins(dydx="x", over=DATA.g).contrasts(),
    "quantile": _with_new("quantile", [0.2, 0.7]),
    "sample": _with_new("sample"),
    "to_r_script": lambda result: result.to_r_script().split("\n\n")[-1],
    "plot_data": _plots,
}
CASES = list(_cases())


def _plain(value):
    """A list of numbers or a text for each column; long columns are thinned."""
    if isinstance(value, npreg.Bandwidth):
        stored = json.loads(value.to_json())
        return [*_plain(value.values), *_plain(value.scale_factors), json.dumps(stored)]
    if hasattr(value, "as_text"):
        return [value.as_text()]
    if hasattr(value, "summary_frame"):
        return _plain(value.summary_frame())
    if hasattr(value, "squared_bias"):
        return _plain(np.array(astuple(value)))
    if isinstance(value, list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [column for part in parts for column in _plain(part)]
    if isinstance(value, str):
        return [value]
    table = pd.DataFrame(value if np.ndim(value) else [value])
    table = table.iloc[::20] if len(table) >= ROWS else table
    labels = f"{list(table.index)} {list(table.columns)}"
    return [labels, *(_column(table.iloc[:, k]) for k in range(table.shape[1]))]


def _column(column):
    if column.dtype.kind != "f":
        return str(column.tolist())
    return [float(f"{number:.13g}") for number in column]


def differences(found, recorded, tolerance, text=True):
    """The readings that differ, each with its error over the largest number in its column."""
    if found.keys() != recorded.keys():
        return [f"readings {sorted(found.keys() ^ recorded.keys())}"]
    errors = {name: _error(found[name], recorded[name], text) for name in found}
    return [f"{name}: {error:.1e}" for name, error in errors.items() if error > tolerance]


def _error(found, recorded, text):
    if isinstance(found, str) or isinstance(recorded, str):
        return 0.0 if found == recorded or not (text or "refused" in (found, recorded)) else np.inf
    if len(found) != len(recorded):
        return np.inf
    if not all(isinstance(each, float) for each in recorded):
        return max(_error(*pair, text) for pair in zip(found, recorded, strict=True))
    found, recorded = np.array(found), np.array(recorded)
    finite = np.isfinite(recorded)
    if not np.array_equal(found[~finite], recorded[~finite], equal_nan=True):
        return np.inf
    scale = np.abs(recorded[finite]).max(initial=1e-3)  # a column of zeros has rounding errors
    return np.nan_to_num(np.abs(found - recorded)[finite], nan=np.inf).max(initial=0) / scale


def load():
    return json.loads(gzip.decompress(RECORDED.read_bytes()))


def main():
    words = [word for word in sys.argv[1:] if word != "--record"]
    chosen = [case for case in CASES if not words or any(word in case.name for word in words)]
    found = {case.name: case.outputs() for case in chosen}
    if sys.argv[1:] == ["--record"]:
        RECORDED.write_bytes(gzip.compress(json.dumps(found).encode(), mtime=0))
        return 0
    recorded = load()
    changed = {name: differences(found[name], recorded[name], TOLERANCE) for name in found}
    for name, readings in changed.items():
        if readings:
            print(f"{name}: {'; '.join(readings)}")
    count = sum(map(bool, changed.values()))
    print(f"{count} of {len(found)} cases changed, in {sum(map(len, found.values()))} readings.")
    return bool(count)


if __name__ == "__main__":
    sys.exit(main())
