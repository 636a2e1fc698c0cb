"""The trial's records as lines, counts, a CSV table and an exit status."""

import pandas as pd

from validation.field_trial.calls import ESTIMATORS
from validation.field_trial.flags import FATAL, KINDS


def flag_lines(record):
    call = f"{record.estimator} {record.variable}"
    return [f"{record.case.name:20} {call:25} {kind:8} {detail}" for kind, detail in record.flags]


def as_table(records):
    """A row for each call, with a 0/1 column for each kind of flag."""
    return pd.DataFrame(
        {
            "data": record.case.name,
            "source": record.case.source,
            "set": record.case.set,
            "tags": " ".join(record.case.tags),
            "estimator": record.estimator,
            "formula": record.formula,
            "rows": record.rows,
            "seconds": round(record.seconds, 2),
            "flagged": int(bool(record.flags)),
            **{kind: int(kind in record.kinds) for kind in KINDS},
            "warned": int(bool(record.warnings)),
            "details": " | ".join(f"{kind}: {detail}" for kind, detail in record.flags),
            "warnings": " | ".join(record.warnings),
        }
        for record in records
    )


def counts(records):
    """Text that counts calls by estimator and by set, and ends with the totals."""
    table = as_table(records).assign(calls=1)
    columns = ["calls", "flagged", *KINDS, "warned"]
    by_estimator = table.groupby("estimator")[columns].sum()
    by_estimator = by_estimator.loc[[name for name in ESTIMATORS if name in by_estimator.index]]
    by_set = table.groupby("set", sort=False)[columns].sum()
    total = table[columns].sum().to_frame("all").T
    return (
        f"{pd.concat([by_estimator, by_set, total]).to_string()}\n\n"
        f"Data sets: {table['data'].nunique()}. Calls: {len(table)}, of which "
        f"{table['flagged'].sum()} were flagged and {table['warned'].sum()} warned. "
        f"Fits took {table['seconds'].sum():.0f} CPU-seconds."
    )


def exit_status(records):
    """1 if a call failed or a density is a comb, and otherwise 0."""
    return int(any(kind in FATAL for record in records for kind in record.kinds))
