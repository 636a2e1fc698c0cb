"""Coverage of npreg's intervals, size and power of its tests, and its rate of convergence.

    python -m validation.studies.inference [coverage] [tests] [rate] [textbook] [--reps N]

Every sample has its own cross-validated bandwidths. The tables are those of docs/inference.md
and docs/testing.md.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from scipy.signal import lfilter
from statsmodels.genmod.families import Binomial

import npreg as package
from npreg import npreg
from npreg.results.base import fit_of

POINTS = 25
ROUGHNESS = 0.5 / np.sqrt(np.pi)  # ∫K² for the Gaussian kernel


def regressors(rng, n):
    """Every design draws on these. u and v are correlated, and `noise` affects nothing."""
    u = rng.uniform(-1, 1, n)
    return pd.DataFrame(
        {
            "u": u,
            "v": 0.5 * u + rng.normal(0, 0.6, n),
            "t": rng.uniform(-1, 1, n),
            "skewed": rng.gamma(2.0, 0.5, n),
            "years": 6.0 + rng.binomial(12, 0.5, n),
            "dummy": 1.0 * (rng.random(n) < 0.4 + 0.2 * u),
            "g": np.where(rng.random(n) < 0.5 + 0.2 * u, "b", "a"),
            "noise": rng.choice(["a", "b", "c"], n),
        }
    )


def plain(rng, n, mean):
    """Independent rows, with an error whose sd triples across the range of u."""
    data = regressors(rng, n)
    return data.assign(y=mean(data) + (0.5 + 0.25 * data.u) * rng.normal(size=n))


def skewed_errors(rng, n, mean):
    data = regressors(rng, n)
    return data.assign(y=mean(data) + 0.25 * (rng.gamma(4.0, 1.0, n) - 4))


def weighted(rng, n, mean):
    """Selection depends on u and on the error, so that unweighted estimates are biased."""
    data = plain(rng, 8 * n, mean)
    chance = 0.1 + 0.45 * (data.y > mean(data)) + 0.45 * (data.u > 0)
    return data.assign(w=1 / chance)[rng.random(8 * n) < chance].iloc[:n]


def oversampled(rng, n, mean):
    """Rows with a positive error are five times as likely to be drawn."""
    data = plain(rng, 8 * n, mean)
    chance = np.where(data.y > mean(data), 1.0, 0.2)
    return data.assign(w=1 / chance)[rng.random(8 * n) < chance].iloc[:n]


def stratified(rng, n, mean):
    """Rows at one level of g are four times as likely to be drawn."""
    data = plain(rng, 8 * n, mean)
    chance = np.where(data.g == "b", 1.0, 0.25)
    return data.assign(w=1 / chance)[rng.random(8 * n) < chance].iloc[:n]


def serial(length):
    """Series of this length, one after another. v and the error are AR(1) with coefficient 0.7."""

    def draw(rng, n, mean):
        shocks = rng.normal(size=(2, n // length, 50 + length))  # 50 periods to forget the start
        v, error = lfilter([np.sqrt(1 - 0.7**2)], [1, -0.7], shocks)[..., 50:].reshape(2, n)
        data = regressors(rng, n).assign(v=0.7 * v, unit=np.arange(n) // length)
        return data.assign(y=mean(data) + 0.5 * error, span=np.arange(n) // 20)

    return draw


def unrelated_weights(rng, n, mean):
    return plain(rng, n, mean).assign(w=rng.lognormal(0, 0.7, n))


def clustered(count):
    """Clusters of unequal size share 40% of the error variance, most of v's, and all of g."""

    def draw(rng, n, mean):
        data, sizes = regressors(rng, n), np.linspace(1, 3, count)
        school = rng.choice(count, n, p=sizes / sizes.sum())
        shared = rng.normal(size=(3, count))[:, school]
        data["v"] = 0.5 * data.u + 0.6 * (0.8 * shared[0] + 0.6 * rng.normal(size=n))
        data["g"] = np.where(shared[1] > 0, "b", "a")
        error = np.sqrt(0.4) * shared[2] + np.sqrt(0.6) * rng.normal(size=n)
        return data.assign(y=mean(data) + 0.5 * error, school=school)

    return draw


@dataclass
class Design:
    name: str
    n: int
    terms: str
    mean: Callable
    draw: Callable = plain
    options: dict = field(default_factory=dict)

    def fit(self, seed, regtype, **options):
        data = self.draw(np.random.default_rng([seed, self.n]), self.n, self.mean)
        options |= self.options
        return npreg(f"y ~ {self.terms}", data, regtype=regtype, n_jobs=1, **options)


def wave(d):
    return np.sin(3 * d.u)


def mixed(d):
    return np.sin(2 * d.u) + 0.5 * d.v + (d.g == "b") * (0.3 + 0.2 * d.u)


def earnings(d):
    return np.log1p(2 * d.skewed) + 0.1 * d.years - 0.01 * (d.years - 12) ** 2 + 0.3 * d.dummy


def five(d):
    return mixed(d) + 0.5 * d.t**2 + 0.3 * d.u * d.t


def curved(d):
    return np.sin(2 * d.v) + 0.3 * (d.g == "b")


WEIGHTS = {"weights": "w"}
SCHOOLS = {"cluster": "school"}
DESIGNS = [
    Design("one regressor", 200, "u", wave),
    Design("one regressor", 2000, "u", wave),
    Design("linear term, irrelevant factor", 500, "u + v + g + noise", mixed),
    Design("skewed, integer, 0/1", 500, "skewed + years + dummy", earnings, skewed_errors),
    Design("five regressors", 400, "u + v + t + g + noise", five),
    Design("informative weights", 500, "u + v + g", mixed, weighted, WEIGHTS),
    Design("unrelated weights", 300, "u + g", wave, unrelated_weights, WEIGHTS),
    Design("100 clusters", 500, "v + g", curved, clustered(100), SCHOOLS),
    Design("30 clusters", 600, "v + g", curved, clustered(30), SCHOOLS),
]


def slope(mean, data, name):
    step = 1e-5
    up, down = (mean(data.assign(**{name: data[name] + s})) for s in (step, -step))
    return (up - down) / (2 * step)


def true_effects(design, names):
    population = regressors(np.random.default_rng(0), 400_000)
    effects = {}
    for name in names:
        term, _, level = name.removesuffix("]").partition("[T.")
        if level or term == "dummy":
            values = ("a", level) if level else (0.0, 1.0)
            low, high = (design.mean(population.assign(**{term: value})) for value in values)
            effects[name] = np.mean(high - low)
        else:
            effects[name] = np.mean(slope(design.mean, population, term))
    return pd.Series(effects)


def np_error(fit, new):
    """np's `merr`: the local variance of y itself, times ∫K² over the sum of kernel weights."""
    rows, sample, y = (
        fit_of(fit).block.encode(new)[0],
        fit_of(fit).block.values,
        fit_of(fit).sample.y[:, -1],
    )
    weights, continuous = np.ones((len(rows), len(y))), 0
    for k, (variable, value) in enumerate(
        zip(fit_of(fit).block.variables, fit_of(fit).selection.values, strict=True)
    ):
        gap = rows[:, [k]] - sample[:, k]
        if variable.levels:
            weights *= np.where(gap == 0, 1 - value, value / (len(variable.levels) - 1))
        else:
            weights *= np.exp(-0.5 * (gap / value) ** 2) / np.sqrt(2 * np.pi)
            continuous += 1
    mass = weights.sum(axis=1)
    variance = weights @ y**2 / mass - (weights @ y / mass) ** 2
    return np.sqrt(np.maximum(variance, 0) * ROUGHNESS**continuous / mass)


def covers(limits, truth):
    limits = np.asarray(limits)
    return (limits[:, 0] <= truth) & (truth <= limits[:, 1])


def one_sample(design, seed, regtype):
    """What covered and how wide it was, and the intervals of the average effects."""
    fit = design.fit(seed, regtype)
    first, new = fit_of(fit).block.names[0], regressors(np.random.default_rng([seed, 1]), POINTS)
    truth, prediction = design.mean(new).to_numpy(), fit.get_prediction(new)
    limits, margin = prediction.conf_int(), 1.96 * np_error(fit, new)
    slopes = fit.get_gradients(new, first)[first].conf_int()
    curve = fit.plot_data(terms=first, uniform=True, points=POINTS)
    curve = regressors(np.random.default_rng(0), POINTS).assign(**curve.reset_index(drop=True))
    band = curve[["mean_ci_lower", "mean_ci_upper"]].to_numpy()
    found = {
        "points": 100 * covers(limits, truth).mean(),
        "width": np.median(np.diff(limits)),
        "np": 100 * np.mean(np.abs(prediction.predicted_mean - truth) <= margin),
        "np width": 2 * np.median(margin),
        "slopes": 100 * covers(slopes, slope(design.mean, new, first)).mean(),
        "band": 100 * covers(band, design.mean(curve)).all(),
        "band width": np.median(np.diff(band)),
    }
    return found, fit.conf_int().assign(estimate=fit.params)


def coverage(reps, designs=DESIGNS):
    points, effects = {}, {}
    for design in designs:
        for regtype in ("lc", "ll"):
            key = design.name, design.n, regtype
            found, intervals = zip(
                *(one_sample(design, seed, regtype) for seed in range(reps)), strict=True
            )
            points[key] = pd.DataFrame(found).mean()
            truth = true_effects(design, intervals[0].index)
            hits = 100 * np.mean([covers(each, truth) for each in intervals], axis=0)
            lower, upper, estimate = np.array(intervals).transpose(2, 0, 1)
            # An exact interval for an unbiased normal estimate has a ratio of 1.
            ratios = np.median(upper - lower, axis=0) / (3.92 * estimate.std(axis=0))
            effects[key] = {
                "mean": hits.mean(),
                "by effect": ", ".join(f"{hit:.1f}" for hit in hits),
                "width": ", ".join(f"{w:.2f}" for w in np.median(upper - lower, axis=0)),
                "width / 3.92 sd": ratios.mean(),
            }
    show("At points", pd.DataFrame(points).T, reps)
    show("Average effects", pd.DataFrame.from_dict(effects, "index"), reps)


def significance(design, regtype, term):
    def run(seed, departure):
        def mean(d):
            change = {"t": d.t, "v": d.v**2, "noise": d.noise == "b", "g": d.g == "b"}[term]
            return wave(d) + departure * change

        changed = Design(design.name, design.n, design.terms, mean, design.draw, design.options)
        test = package.npsigtest(changed.fit(seed, regtype), term, nboot=199, seed=seed)
        return test.pvalue.iloc[0]

    return f"npsigtest, {regtype}, {design.name}", design.n, run


def specification(name, n, draw, **options):
    def run(seed, departure):
        rng = np.random.default_rng([seed, n])
        data = draw(rng, n, lambda d: 0.5 * d.v + 0.3 * (d.g == "b") + departure * d.v**2)
        if name == "logit":
            data["y"] = 1.0 * (rng.logistic(size=n) < data.v + 4 * departure * (data.v**2 - 0.5))
            model = smf.glm("y ~ v + g", data, family=Binomial())
        else:
            model = smf.wls("y ~ v + g", data, weights=data.get("w", 1.0))
        covariance = {}
        if name == "panel HAC":
            covariance = {"cov_type": "hac-panel", "cov_kwds": {"groups": data.unit, "maxlags": 4}}
        elif name == "HAC, by spans":
            covariance = {"cov_type": "HAC", "cov_kwds": {"maxlags": 8}}
        test = package.npcmstest(
            model.fit(**covariance), "y ~ v + g", data, nboot=199, seed=seed, n_jobs=1, **options
        )
        return test.pvalue

    return f"npcmstest, {name}", n, run


def test_cases():
    cases = [
        (Design("independent term", 200, "u + t", wave), "t"),
        (Design("correlated term", 200, "u + v", wave), "v"),
        (Design("factor", 200, "u + noise", wave), "noise"),
        (Design("weights", 300, "u + g", wave, weighted, WEIGHTS), "g"),
        (Design("weights, continuous term", 300, "u + t", wave, weighted, WEIGHTS), "t"),
        (Design("oversampled errors", 300, "u + g", wave, oversampled, WEIGHTS), "g"),
        (Design("stratified by the term", 300, "u + g", wave, stratified, WEIGHTS), "g"),
        (Design("50 clusters", 300, "u + v", wave, clustered(50), SCHOOLS), "v"),
    ]
    return [
        *(significance(design, kind, term) for design, term in cases for kind in ("lc", "ll")),
        specification("OLS", 200, plain),
        specification("logit", 300, plain),
        specification("weights", 300, weighted),
        specification("50 clusters", 300, clustered(50), **SCHOOLS),
        specification("panel HAC", 300, serial(10)),
        specification("HAC, by spans", 400, serial(400), cluster="span"),
    ]


def tests(reps):
    """Rejections at the 5% level: under the null, and (a fifth as often) 0.25 away from it."""
    table = {
        (name, n): {
            "size": 100 * np.mean([run(seed, 0.0) <= 0.05 for seed in range(reps)]),
            "power": 100 * np.mean([run(seed, 0.25) <= 0.05 for seed in range(reps // 5)]),
        }
        for name, n, run in test_cases()
    }
    show("Tests", pd.DataFrame(table).T, reps)


def rate(reps):
    """The root mean squared error over the interior, and its slope in n on logarithmic scales."""
    sizes, grid = [250, 1000, 4000, 16000], pd.DataFrame({"u": np.linspace(-0.8, 0.8, 50)})
    table = {}
    for regtype in ("lc", "ll"):
        errors = []
        for n in sizes:
            fits = (Design("", n, "u", wave).fit(seed, regtype) for seed in range(reps))
            errors.append(np.sqrt(np.mean([(fit.predict(grid) - wave(grid)) ** 2 for fit in fits])))
        exponent = np.polyfit(np.log(sizes), np.log(errors), 1)[0]
        table[regtype] = dict(zip(sizes, errors, strict=True)) | {"exponent": exponent}
    show("Root mean squared error by n", pd.DataFrame(table).T, reps, digits=4)


def textbook(reps):
    """Standard errors over the true sd, where sin 3u is flat, steep, and at its edge."""
    new = pd.DataFrame({"u": [np.pi / 6, 0.0, 1.0]}, ["flat", "steep", "edge"])
    design, found = Design("", 500, "u", wave), []
    for seed in range(reps):
        robust, asymptotic = (
            design.fit(seed, "ll", bws=[0.12], cov_type=kind) for kind in ("robust", "asymptotic")
        )
        errors = (fit.get_prediction(new).se_mean for fit in (robust, asymptotic))
        found.append([robust.predict(new), *errors, np_error(robust, new)])
    ratios = np.mean(found, axis=0)[1:] / np.std(found, axis=0)[0]
    table = pd.DataFrame(ratios, ["robust", "asymptotic", "np"], new.index)
    show("Standard error over true sd", table, reps)


def show(title, table, reps, digits=2):
    print(f"\n{title}, {reps} samples\n{table.round(digits).to_string()}", flush=True)


if __name__ == "__main__":
    parts = {coverage: 500, tests: 1000, rate: 40, textbook: 1000}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--reps", type=int)
    arguments = parser.parse_args()
    for part, default in parts.items():
        if part.__name__ in arguments.parts or not arguments.parts:
            part(arguments.reps or default)
