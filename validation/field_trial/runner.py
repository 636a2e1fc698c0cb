"""Make the calls, and record the flags, warnings and time of each."""

import time
import warnings
from dataclasses import dataclass, field

from threadpoolctl import threadpool_limits

from validation.field_trial import flags
from validation.field_trial.calls import default_calls
from validation.field_trial.cases import Case
from validation.field_trial.samples import draw_sample
from validation.field_trial.sketches import Sketch


@dataclass
class Record:
    """What came of one call. `seconds` is the CPU time of the fit and its summary."""

    case: Case
    estimator: str
    formula: str
    rows: int
    seconds: float = 0.0
    flags: list = field(default_factory=list)
    warnings: list = field(default_factory=list)
    sketch: Sketch | None = None

    @property
    def variable(self):
        """The outcome, or the variable of an unconditional estimate."""
        return self.formula.replace("~", " ").split()[0]

    @property
    def kinds(self):
        """The kinds of its flags, each once."""
        return list(dict.fromkeys(flag.kind for flag in self.flags))


def run_case(case, estimators, sketched=False):
    """The records of a case's calls to `estimators`, made on one core."""
    with threadpool_limits(1):
        calls = default_calls(draw_sample(case))
        return [run_call(case, call, sketched) for call in calls if call.estimator in estimators]


def run_call(case, call, sketched=False):
    record = Record(case, call.estimator, call.formula, call.rows)
    try:
        fit = _fit_and_judge(call, record)
        if sketched and call.sketch:
            with warnings.catch_warnings(action="ignore"):  # drawing must not change the counts
                record.sketch = call.sketch(fit)
    except Exception as error:
        record.flags.append(flags.Flag("failed", _one_line(error)))
    record.flags.extend(flags.duration(record.seconds))
    return record


def _fit_and_judge(call, record):
    """Fill in `record`, as far as the call gets, and return the fit."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            fit = _timed_fit(call, record)
            record.flags.extend(call.judge(fit))
        finally:
            record.warnings = list(dict.fromkeys(_one_line(each.message) for each in caught))
    return fit


def _timed_fit(call, record):
    start = time.process_time()
    try:
        fit = call.fit()
        fit.summary().as_text()
    finally:
        record.seconds = time.process_time() - start
    return fit


def _one_line(problem):
    return f"{type(problem).__name__}: {' '.join(str(problem).split())}"
