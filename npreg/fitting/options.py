"""The options that estimators share, checked once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

from npreg.common import check_choice, check_count, reject_unknown
from npreg.engine.profiles import ORDERS
from npreg.outputs.bandwidth import Bandwidth
from npreg.sampling.resampling import SCHEMES, Resampler

KERNEL_OPTIONS = ("bwtype", "ckertype", "ckerorder", "ukertype", "okertype")
DATA_OPTIONS = ("weights", "cluster", "missing")
MOST_DRAWS = 100_000
_GENERALIZED = ("npreg", "npudens", "npcdens", "npconmode", "npplreg", "npscoef", "npksum")
# A distribution function whose h moves with the point can fall as well as rise.
_WITH_NEIGHBOURS = {
    "generalized_nn": _GENERALIZED,
    "adaptive_nn": (*_GENERALIZED, "npudist", "npcdist", "npqreg"),
}


class SharedOptions(TypedDict, total=False):
    bws: Any
    bwmethod: str | None
    guards: bool
    bwtype: str
    ckertype: str
    ckerorder: int
    ukertype: str
    okertype: str | None
    weights: Any
    cluster: Any
    missing: str
    cov_type: str
    bootstrap: str
    nboot: int
    block_length: int | None
    undersmooth: bool
    nmulti: int | None
    seed: int
    n_jobs: int
    progress: bool | None


@dataclass(frozen=True)
class Options:
    """A call's options, less its data. `own` holds those that only its estimator has."""

    bws: Any = None
    bwmethod: str | None = None
    guards: bool = True
    bwtype: str = "fixed"
    ckertype: str = "gaussian"
    ckerorder: int = 2
    ukertype: str = "aitchisonaitken"
    okertype: str | None = None
    cov_type: str = "robust"
    bootstrap: str = "wild"
    nboot: int = 399
    block_length: int | None = None
    undersmooth: bool = False
    nmulti: int | None = None
    seed: int = 0
    n_jobs: int = -1
    progress: bool | None = None
    own: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("bwtype", self.bwtype, ("fixed", "generalized_nn", "adaptive_nn"))
        check_choice("ckertype", self.ckertype, ORDERS)
        check_count("ckerorder", self.ckerorder)
        check_choice(
            f"With ckertype={self.ckertype!r}, ckerorder", self.ckerorder, ORDERS[self.ckertype]
        )
        check_choice("ukertype", self.ukertype, ("aitchisonaitken", "liracine"))
        check_choice("okertype", self.okertype, (None, "liracine", "wangvanryzin", "racineliyan"))
        check_choice("cov_type", self.cov_type, ("robust", "asymptotic", "bootstrap"))
        check_choice("bootstrap", self.bootstrap, SCHEMES)
        check_choice("guards", self.guards, (False, True))
        check_choice("undersmooth", self.undersmooth, (False, True))
        check_choice("progress", self.progress, (None, False, True))
        check_count("seed", self.seed, least=0)
        check_count("nboot", self.nboot, least=19)
        check_count("n_jobs", self.n_jobs, least=-1024)
        for name in ("nmulti", "block_length"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.n_jobs == 0:
            raise ValueError(
                "n_jobs must be a number of cores, or -1 for all that are ours, not 0."
            )
        if self.nboot > MOST_DRAWS:
            raise ValueError(f"nboot is at most {MOST_DRAWS:,}, not {self.nboot:,}.")
        if self.block_length is not None and self.bootstrap != "block":
            raise ValueError("block_length applies only with bootstrap='block'.")

    @property
    def resampler(self) -> Resampler:
        return Resampler(self.bootstrap, self.nboot, self.seed, self.block_length)

    @property
    def stored(self) -> dict[str, Any]:
        """The options that give bandwidths their meaning."""
        return {name: getattr(self, name) for name in KERNEL_OPTIONS} | dict(self.own)


def read_options(
    function: str,
    given: Mapping[str, Any],
    own: Mapping[str, Any] | None = None,
    without: Iterable[str] = (),
) -> tuple[Options, dict[str, Any]]:
    """The checked options, and the arguments among them for `build_dataset`.

    `own` has the estimator's own options, None where not given; `without` names shared ones
    that it lacks. A `Bandwidth` in `bws` supplies its stored options, which must not conflict.
    """
    own, given = dict(own or {}), dict(given)
    reject_unknown(function, given, {*SharedOptions.__annotations__, *own} - set(without))
    if isinstance(bws := given.get("bws"), Bandwidth):
        _adopt(bws, given, [name for name in KERNEL_OPTIONS if name not in without])
        _adopt(bws, own, list(own))
        if bws.options.get("bwmatrix") == "covariance" and "bwmatrix" not in own:
            raise ValueError(
                f"bws was chosen with bwmatrix='covariance', which {function} lacks, so its h is "
                "not in the variables' units."
            )
    if given.get("cov_type") != "bootstrap":
        for name in {"bootstrap", "nboot", "block_length"} & set(given):
            raise ValueError(f"{name} applies only with cov_type='bootstrap'.")
    if given.get("bootstrap") == "block" and given.get("cluster") is not None:
        raise ValueError("bootstrap='block' cannot keep clusters whole. Use 'pairs' or 'wild'.")
    if given.get("cov_type") == "asymptotic" and given.get("cluster") is not None:
        raise ValueError("cov_type='asymptotic' assumes independent rows, so it takes no cluster.")
    data_arguments = {name: given.pop(name) for name in DATA_OPTIONS if name in given}
    options = Options(**given, own=own)
    if options.bwtype != "fixed":
        _check_neighbours(function, options)
    return options, data_arguments


def _adopt(bws: Bandwidth, chosen: dict[str, Any], names: list[str]) -> None:
    """Fill in these options from stored bandwidths, and refuse a choice that contradicts them."""
    for name in names:
        if (used := bws.conflict(name, chosen.get(name))) is not None:
            raise ValueError(
                f"{name}={chosen[name]!r}, but bws was chosen with {name}={used!r}. "
                "To use its numbers regardless, pass its .values."
            )
        if chosen.get(name) is None and name in bws.options:
            chosen[name] = bws.options[name]


def _check_neighbours(function: str, options: Options) -> None:
    """Refuse nearest neighbours wherever only a fixed bandwidth has a meaning."""
    bwtype = f"bwtype={options.bwtype!r}"
    if function not in (able := _WITH_NEIGHBOURS[options.bwtype]):
        raise ValueError(f"{bwtype} is for {', '.join(able)}. In {function}, use bwtype='fixed'.")
    if options.bwmethod is not None and not str(options.bwmethod).startswith("cv."):
        raise ValueError(
            f"{bwtype} needs a number of neighbours, which bwmethod={options.bwmethod!r} does not "
            "give. Use cross-validation, or give bws."
        )
    if options.own.get("bounds") or options.own.get("bwmatrix") == "covariance":
        raise ValueError(f"bounds and bwmatrix need bwtype='fixed', not {bwtype}.")
