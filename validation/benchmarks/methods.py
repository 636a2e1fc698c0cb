"""Every estimator, kernel and bandwidth type, beside np 0.60-20 where it has a twin.

    validation/run --python -m validation.benchmarks.methods [searches] [results] [--rows N]

Results methods are timed on a fit that has computed nothing yet. np is left out with --alone.
"""

import argparse
import pickle
import warnings
from functools import partial
from itertools import product

import matplotlib.pyplot as plt
import numpy as np

import npreg
from npreg.rbridge import r_value
from npreg.rbridge.call import np_call
from npreg.rbridge.counterparts import COUNTERPARTS
from validation.benchmarks.problems import smooth, timed

MODELS = [
    ("npreg", "y ~ x1 + x2 + g", {}),
    ("npreg", "y ~ x1 + x2 + g", {"regtype": "ll"}),
    ("npudens", "~ x1 + x2 + g", {}),
    ("npudist", "~ x1 + x2", {}),
    ("npcdens", "y ~ x1 + g", {}),
    ("npcdist", "y ~ x1 + g", {}),
    ("npqreg", "y ~ x1 + g", {}),
    ("npconmode", "g ~ x1 + y", {}),
    ("npplreg", "y ~ x2 | x1 + g", {}),
    ("npscoef", "y ~ x2 | x1 + g", {}),
    ("npindex", "y ~ x1 + x2", {}),
    ("crs", "y ~ x1 + x2 + g", {}),
]
SMOOTHING = [
    {"ckerorder": 4},
    {"ckertype": "epanechnikov"},
    {"ckertype": "uniform"},
    {"bwtype": "generalized_nn"},
    {"bwtype": "adaptive_nn"},
]
NOT_OFFERED = (
    *(f"{estimator} generalized_nn" for estimator in ("npudist", "npcdist", "npindex")),
    "npindex adaptive_nn",
)
NEIGHBOUR_ROWS = 200
WITH_EFFECTS = ("npreg", "npindex")  # their summaries average the gradients

# Our call and np's, which sees the bandwidths `bw`, a fit `fit` and 1,000 rows `new`.
METHODS = {
    "fitted": (lambda fit, new: fit.fittedvalues, "{estimator}(bw)"),
    "predict 1": (lambda fit, new: fit.predict(new[:1]), "{estimator}(bw, newdata = new[1, ])"),
    "predict 1,000": (lambda fit, new: fit.predict(new), "{estimator}(bw, newdata = new)"),
    "intervals 1,000": (
        lambda fit, new: fit.get_prediction(new).summary_frame(),
        "se({estimator}(bw, newdata = new))",
    ),
    "gradients": (lambda fit, new: fit.gradients, "{estimator}(bw, gradients = TRUE)"),
    "summary": (lambda fit, new: fit.summary().as_text(), "summary({estimator}(bw{effects}))"),
    "plot": (
        lambda fit, new: plt.close(fit.plot()),
        'plot(bw, perspective = FALSE, plot.errors.method = "asymptotic")',
    ),
    "pickle": (
        lambda fit, new: pickle.loads(pickle.dumps(fit)),
        "unserialize(serialize(fit, NULL))",
    ),
}


def name_of(estimator, options):
    return " ".join([estimator, *(f"order {v}" if v == 4 else v for v in options.values())])


def time_np(code, setup="", **values):
    """The median of up to five runs within half a second (NaN if np fails), and `bw$fval`."""
    program = f"""pdf(NULL); set.seed(1); times <- bw <- c(); {setup}
        try(suppressWarnings(while (length(times) < 5 && sum(times) < 0.5) capture.output({{
            start <- Sys.time(); {code}
            times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
        }})), silent = TRUE)
        dev.off(); c(if (length(times)) median(times) else NaN, bw$fval, NaN)"""
    return r_value(program, **values)[:2]


def search_np(estimator, formula, options, data):
    """np's seconds and criterion. Its neighbour searches take minutes, so they are scaled as n²."""
    sides = ("cx", "cy") if estimator.startswith("npc") else ("c",)
    arguments = {k.replace("cker", f"{s}ker"): v for s in sides for k, v in options.items()}
    listed = "".join(f", {name} = {value!r}" for name, value in arguments.items())
    call = f"bw <- {COUNTERPARTS[estimator].bandwidth_function}({formula}, data = data{listed})"
    if "bwtype" not in options or estimator == "npudist":  # whose cost is linear
        return time_np(call, data=data)
    return time_np(call, data=data[:NEIGHBOUR_ROWS])[0] * (len(data) / NEIGHBOUR_ROWS) ** 2, np.nan


def searches(data, alone):
    """npqreg and npconmode are left out, since their searches are npcdist's and npcdens's."""
    print("| Search | npreg (s) | np (s) | Times faster | Criteria |")
    for (estimator, formula, own), smoothing in product(MODELS, [{}, *SMOOTHING]):
        options, name = own | smoothing, name_of(estimator, own | smoothing)
        if estimator in ("npqreg", "npconmode") or name in NOT_OFFERED:
            continue
        if estimator == "crs" and smoothing:
            continue
        ours, fit = timed(partial(getattr(npreg, estimator), formula, data, **options), 0.5)
        theirs = criterion = np.nan
        if not alone and estimator in COUNTERPARTS:
            theirs, criterion = search_np(estimator, formula, options, data)
        times = f"{ours:.3f} | {theirs:.1f} | {theirs / ours:,.0f}"
        print(f"| {name} | {times} | {fit.criterion():.7g}, {criterion:.7g} |", flush=True)


def results(data, alone):
    new = smooth(1_000, shape="uniform", seed=12)
    print(f"| Milliseconds, npreg / np | {' | '.join(METHODS)} |")
    for estimator, formula, options in MODELS + [(*MODELS[0][:2], each) for each in SMOOTHING]:
        fit, cells = getattr(npreg, estimator)(formula, data, **options), []
        stored, effects = pickle.dumps(fit), ", gradients = TRUE" * (estimator in WITH_EFFECTS)
        for name, (method, twin) in METHODS.items():
            if not hasattr(type(fit), "gradients") and name == "gradients":
                cells.append("")
                continue
            fresh = iter([pickle.loads(stored) for _ in range(5)])
            ours = timed(lambda method=method, fresh=fresh: method(next(fresh), new), 0.5)[0]
            cells.append(f"{1e3 * ours:,.1f}")
            if twin and not alone and estimator in COUNTERPARTS:
                code, setup = twin.format(estimator=estimator, effects=effects), np_call(fit).code()
                setup = f"suppressWarnings(capture.output({{{setup}}}))"
                cells[-1] += f" / {1e3 * time_np(code, setup, data=data, new=new)[0]:,.1f}"
        print(f"| {name_of(estimator, options)} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--rows", type=int, default=1_000)
    parser.add_argument("--alone", action="store_true")
    asked = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # compact kernels leave some new rows undefined
    npreg.npreg("y ~ x1 + g", smooth(3_000)).plot()  # load compiled code and fonts
    for part in searches, results:
        if part.__name__ in asked.parts or not asked.parts:
            part(smooth(asked.rows, shape="uniform", seed=11), asked.alone)


if __name__ == "__main__":
    main()
