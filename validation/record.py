"""Keep np's answers in tests/recorded/, for the tests that run without R.

Run it with `validation/run --record`.
"""

import json
from pathlib import Path

from npreg.rbridge import r_value
from validation.designs import DESIGNS

RECORDED = Path(__file__).parent.parent / "tests" / "recorded"


def np_optimum(design):
    """Where np's default search ends."""
    options = ", ".join(f'{name} = "{value}"' for name, value in design.options.items())
    code = f'{design.estimator}bw({design.formula}, data = data, {options})[c("fval", "bw")]'
    found = r_value(code, data=design.data())
    return {"criterion": found["fval"].item(), "bws": found["bw"].tolist()}


def write(name, answers):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in answers.items())
    (RECORDED / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    write("searches", {design.name: np_optimum(design) for design in DESIGNS})
