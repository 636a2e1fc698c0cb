"""Keep np's answers in tests/recorded/, for the tests that run without R.

Run it with `validation/run --record`.
"""

import json
from pathlib import Path

import numpy as np

from npreg.rbridge import r_value
from validation.designs import DESIGNS, MODELS, mixed_sample

RECORDED = Path(__file__).parent.parent / "tests" / "recorded"
ROWS = 10


def np_optimum(design):
    """Where np's default search ends."""
    options = ", ".join(f'{name} = "{value}"' for name, value in design.options.items())
    code = f'{design.estimator}bw({design.formula}, data = data, {options})[c("fval", "bw")]'
    found = r_value(f"npseed(42); {code}", data=design.data())
    return {"criterion": found["fval"].item(), "bws": found["bw"].tolist()}


def np_answers(model):
    """Estimates at the sample's first rows and, for `npreg`, its gradients."""
    code = f"{model.r_code}; list(estimates = {model.estimates})"
    answers = r_value(code, data=mixed_sample())
    if model.estimator == "npreg":
        code = f"{model.r_code}; gradients(npreg(bw, gradients = TRUE))"
        answers["gradients"] = r_value(code, data=mixed_sample())
    return {name: np.asarray(values)[:ROWS].squeeze().tolist() for name, values in answers.items()}


def write(name, answers):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in answers.items())
    (RECORDED / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    write("estimates", {model.name: np_answers(model) for model in MODELS})
    write("searches", {design.name: np_optimum(design) for design in DESIGNS})
