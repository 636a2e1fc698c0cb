"""Every estimator's results methods, on a fresh fit at known bandwidths, in milliseconds.

python -m validation.benchmarks.methods [--rows 1000 20000]
"""

import argparse
import pickle
import warnings
from functools import partial

import matplotlib.pyplot as plt

import npreg
from validation.benchmarks.problems import smooth, timed

MODELS = [
    ("npreg", "y ~ x1 + x2 + g", {"regtype": "ll"}),
    ("npreg", "y ~ x1 + x2 + g", {"ckerorder": 4}),
    ("npreg", "y ~ x1 + g", {"ckertype": "quartic"}),
    ("npreg", "y ~ x1 + g", {"bwtype": "adaptive_nn"}),
    ("npudens", "~ x1 + x2 + g", {}),
    ("npudist", "~ x1 + x2", {}),
    ("npcdens", "y ~ x1 + g", {}),
    ("npcdist", "y ~ x1 + g", {}),
    ("npqreg", "y ~ x1 + g", {}),
    ("npconmode", "g ~ x1 + y", {}),
    ("npplreg", "y ~ x2 + g | x1", {}),
    ("npscoef", "y ~ x2 | x1 + g", {}),
    ("npindex", "y ~ x1 + x2", {}),
    ("crs", "y ~ x1 + x2 + g", {}),
]
METHODS = {
    "fitted": lambda fit, new: fit.fittedvalues,
    "predict 1": lambda fit, new: fit.predict(new[:1]),
    "predict 1,000": lambda fit, new: fit.predict(new),
    "intervals 1,000": lambda fit, new: fit.get_prediction(new).summary_frame(),
    "summary": lambda fit, new: fit.summary().as_text(),
    "plot": lambda fit, new: plt.close(fit.plot()),
    "pickle": lambda fit, new: pickle.loads(pickle.dumps(fit)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 20_000])
    warnings.simplefilter("ignore", UserWarning)  # compact kernels leave some new rows undefined
    npreg.npreg("y ~ x1 + g", smooth(3_000)).plot()  # load compiled code and fonts
    new = smooth(1_000, shape="uniform", seed=12)
    print(f"| Model | Rows | search | {' | '.join(METHODS)} |")
    for rows in parser.parse_args().rows:
        data = smooth(rows, shape="uniform", seed=11)
        for estimator, formula, options in MODELS:
            search, fit = timed(partial(getattr(npreg, estimator), formula, data, **options), 0.3)
            fresh = pickle.dumps(fit)
            times = [search] + [
                timed(partial(method, pickle.loads(fresh), new), 1e-9)[0]
                for method in METHODS.values()
            ]
            name = " ".join([estimator, *map(str, options.values())])
            print(
                f"| {name} | {rows:,} | {' | '.join(f'{1e3 * t:,.0f}' for t in times)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
