"""What the guards did, as bandwidths keep it, and the sentences that tell the user."""

from dataclasses import dataclass

from npreg.bandwidths.findings import Code

_ERRORS = (
    "Cross-validation held them out together, and robust errors are clustered by them. If you "
    "know the groups, pass them as cluster."
)
_SENTENCES = {
    Code.TIED_REGRESSORS: f"Rows with the same regressors share their errors. {_ERRORS}",
    Code.TIED_VALUES: f"Rows with the same value of {{terms}} share their errors. {_ERRORS}",
    Code.SPANS: (
        "Neighbours along {terms} share their errors, as in a time series. Cross-validation held "
        "out spans of them together, and robust errors are clustered by span."
    ),
    Code.HEAPS: (
        "{terms} is heaped on some values, which would have made the density a comb, so "
        "cross-validation held out equal values together."
    ),
    Code.POINT_MASS: (
        "{terms} is heaped on a value that has a probability of its own. Distribution functions "
        "and quantiles keep that mass whole; a density can only draw it as a bump."
    ),
    Code.COMB: (
        "The density of {terms} came out as a comb of over 10 modes, so its bandwidth was raised "
        "to the plug-in rule's or more."
    ),
    Code.FAR_ROWS: (
        "Row {rows} lies so far from the rest that it more than doubles the bandwidth of "
        "likelihood cross-validation, so cv.ls was used instead."
    ),
    Code.FEW_NEIGHBOURS: (
        "The criterion preferred so few neighbours that the density is all spikes, so k was kept "
        "at or above the square root of the number of distinct values."
    ),
    Code.SHARED_BANDWIDTH: (
        "A bandwidth for each regression would have biased the coefficients or made them noisy, "
        "so all share one, cross-validated on y less the linear part. guards=False keeps them "
        "apart."
    ),
    Code.OPTIMUM_PASSED_OVER: (
        "The criterion has another optimum, lower by no more than fitting noise would explain, "
        "and it was passed over. Give nmulti to take the lowest."
    ),
    Code.TIES_UNGUARDED: (
        "{terms} is heaped on a few values, and the criterion has no optimum above their spacing."
    ),
    Code.FAR_ROWS_UNGUARDED: (
        "Row {rows} lies so far from the rest that it more than doubles the bandwidth of "
        "likelihood cross-validation."
    ),
    Code.UNDERSMOOTHED: "The bandwidths are undersmoothed.",
    Code.TWINS: f"Most rows have an exact twin. {_ERRORS}",
    Code.RULE_OF_THUMB: "{terms} is heaped on a few values, so its bandwidth is a rule of thumb.",
    Code.TIES_SPLIT: (
        "{terms} is heaped on some values, at which the distribution function is midway up its "
        "step."
    ),
    Code.RAISED_TO_GAP: (
        "Cross-validation ran a fit through the rows, so a bandwidth was raised to half the gap "
        "between values."
    ),
}
# These say how a sound result was reached. The others cast doubt on the data or the model.
_ROUTINE = (
    Code.SHARED_BANDWIDTH,
    Code.OPTIMUM_PASSED_OVER,
    Code.UNDERSMOOTHED,
)


@dataclass(frozen=True)
class GuardRecord:
    """A guard's code, the terms that it concerns, and the labels of any rows that it names."""

    code: Code
    terms: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()

    @property
    def note(self) -> str:
        return _SENTENCES[self.code].format(terms=", ".join(self.terms), rows=", ".join(self.rows))

    @property
    def doubtful(self) -> bool:
        return self.code not in _ROUTINE
