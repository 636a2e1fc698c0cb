"""The comparisons that a run makes, and the manual page that lists them."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from npreg.rbridge.differences import REASONS

PAGE = Path(__file__).parent.parent / "docs" / "validation.md"
_FLOOR = -12  # smaller differences vary with the processor, and the page should not

_INTRODUCTION = """\
# Validation against R

`validation/run` writes this page. It runs R's np 0.60-20 beside npreg, on the same data.
To check a fit of your own, use [`compare`](r.md).

A difference is the largest absolute one, over the largest of R's values, rounded up to a power
of ten and to no less than 1e-12. The tolerance is 1e-9, unless np itself is less precise: it
rounds the constants of some kernels, and its normal distribution function is right to 4e-8,
an error that a gradient divides by the bandwidth.
A deliberate difference is left out of the figure and named in the verdict;
[each has its evidence](differences.md).
"""
SECTIONS = {
    "Given bandwidths": "Estimates are compared at every sample row, and at new rows.",
    "Random models": "Seeded draws of the variables, their kinds, the kernels and the bandwidths.",
    "The vignette": (
        'The examples of Hayfield and Racine (2008), as `vignette("np")` gives them. np runs its '
        "search, and npreg is compared at np's bandwidths. The next section has npreg's own search."
    ),
    "Searches": (
        "Each package runs its own search. npreg's criterion may be worse than np's by at most "
        "1e-6 of its value."
    ),
    "Other references": "Where np has no counterpart, or follows another formula.",
}


class Report:
    """Each method notes a comparison, and fails the test if it is out of tolerance."""

    def __init__(self):
        self.rows = defaultdict(list)

    def table(self, section, label, table):
        """The result of `compare`; `label` is the estimator, the data and the options."""
        for quantity, row in table.iterrows():
            reasons = [reason for reason in REASONS if f"{reason}:" in row["note"]]
            name = quantity.replace(" at new rows", "")
            self._add(section, label, name, row["max_rel_diff"], row["tolerance"], reasons)
        assert table["agrees"].all(), f"{label}\n{table.drop(columns='note')}"

    def close(self, section, label, quantity, ours, theirs, tolerance=1e-9):
        ours, theirs = (np.ravel(np.asarray(each, dtype=float)) for each in (ours, theirs))
        assert ours.shape == theirs.shape
        gap = np.nan_to_num(np.abs(ours - theirs).max() / np.abs(theirs).max(), nan=np.inf)
        self._add(section, label, quantity, gap, tolerance, [])
        assert gap <= tolerance, f"{label} {quantity}: {gap:.1e}"

    def search(self, label, method, ours, theirs):
        maximised = label[0] in ("npudens", "npcdens", "npconmode")
        loss = (theirs - ours if maximised else ours - theirs) / abs(theirs)
        verdict = "better" if loss < -1e-6 else "equal" if loss <= 1e-6 else f"WORSE by {loss:.0e}"
        self.rows["Searches"].append((*label, method, f"{theirs:.6g}", f"{ours:.6g}", verdict))
        assert loss <= 1e-6, f"{label}: {ours} against np's {theirs}"

    def _add(self, section, label, quantity, gap, tolerance, reasons):
        self.rows[section].append((*label, quantity, gap, tolerance, reasons))

    def page(self):
        parts = [_INTRODUCTION]
        for section, text in SECTIONS.items():
            table = _searches if section == "Searches" else _differences
            parts.append(f"## {section}\n\n{text}\n\n{_markdown(table(self.rows[section]))}\n")
        return "\n".join(parts)


def describe(options):
    return ", ".join(f"{name}={value}" for name, value in options.items())


def _searches(rows):
    columns = ["Estimator", "Data", "Options", "Criterion", "np", "npreg", "Verdict"]
    return pd.DataFrame(rows, columns=columns)


def _differences(rows):
    """A row for each model and tolerance."""
    keys = ["Estimator", "Data", "Options"]
    rows = pd.DataFrame(rows, columns=[*keys, "quantity", "gap", "tolerance", "reasons"])
    lines = []
    for (*label, tolerance), group in rows.groupby([*keys, "tolerance"], sort=False):
        gap, reasons = group["gap"].max(), sorted(set(group["reasons"].sum()))
        verdict = "FAILS" if gap > tolerance else "agrees"
        if np.isnan(gap):
            verdict = "deliberate: " + ", ".join(reasons).lower()
        elif reasons:
            verdict += ", apart from " + ", ".join(reasons).lower()
        compared = group["quantity"][group["gap"].notna() | np.isnan(gap)]
        lines.append(
            (*label, ", ".join(compared.unique()), _power(gap), _power(tolerance), verdict)
        )
    return pd.DataFrame(lines, columns=[*keys, "Compared", "Difference", "Tolerance", "Verdict"])


def _power(value):
    if not math.isfinite(value):
        return ""
    return f"1e{math.ceil(math.log10(max(value, 10.0**_FLOOR)) - 1e-9)}"


def _markdown(table):
    lines = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "\n".join(
        "| " + " | ".join(c.replace("|", r"\|") for c in line) + " |" for line in lines
    )
