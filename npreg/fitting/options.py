"""The options that estimators share: their choices, their defaults, and one check of them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar, get_args

import numpy as np
import pandas as pd

from npreg.common import check_choice, check_count
from npreg.engine import parallel
from npreg.engine.profiles import ORDERS
from npreg.outputs.bandwidth import Bandwidth
from npreg.sampling.resampling import Resampler

BandwidthType = Literal["fixed", "generalized_nn", "adaptive_nn"]
ContinuousKernel = Literal["gaussian", "epanechnikov", "epan2", "quartic", "uniform"]
KernelOrder = Literal[2, 4, 6, 8]
UnorderedKernel = Literal["aitchisonaitken", "liracine"]
OrderedKernel = Literal["liracine", "wangvanryzin", "racineliyan"]
RuleOfThumb = Literal["normal-reference", "scott", "silverman", "iqr"]
CovarianceType = Literal["robust", "asymptotic", "bootstrap"]
BootstrapScheme = Literal["wild", "pairs", "block"]
Missing = Literal["drop", "raise"]
ByTerm = Mapping[str, float] | Sequence[float] | pd.Series | np.ndarray | float
GivenBandwidths = Bandwidth | ByTerm
ColumnLike = str | pd.Series | np.ndarray | Sequence[Any]

Value = TypeVar("Value")

KERNEL_OPTIONS = ("bwtype", "ckertype", "ckerorder", "ukertype", "okertype")
MOST_DRAWS = 100_000
_FEWEST_DRAWS = 19  # the fewest with which a test can reject at the 5% level
_BOOTSTRAP_OPTIONS = ("bootstrap", "nboot", "block_length")


@dataclass(frozen=True)
class Options:
    """The shared options of one call, checked, and with every default filled in."""

    bws: Any = None
    bwmethod: str | None = None
    guards: bool = True
    bwtype: BandwidthType = "fixed"
    ckertype: ContinuousKernel = "gaussian"
    ckerorder: KernelOrder = 2
    ukertype: UnorderedKernel = "aitchisonaitken"
    okertype: OrderedKernel | None = None  # the default depends on the variable's role
    cov_type: CovarianceType = "robust"
    bootstrap: BootstrapScheme = "wild"
    nboot: int = 399
    block_length: int | None = None
    undersmooth: bool = False
    nmulti: int | None = None
    seed: int = 0
    n_jobs: int = -1
    progress: bool | None = None

    def __post_init__(self) -> None:
        check_choice("bwtype", self.bwtype, get_args(BandwidthType))
        check_choice("ckertype", self.ckertype, get_args(ContinuousKernel))
        check_count("ckerorder", self.ckerorder)
        check_choice(
            f"With ckertype={self.ckertype!r}, ckerorder", self.ckerorder, ORDERS[self.ckertype]
        )
        check_choice("ukertype", self.ukertype, get_args(UnorderedKernel))
        check_choice("okertype", self.okertype, (None, *get_args(OrderedKernel)))
        check_choice("cov_type", self.cov_type, get_args(CovarianceType))
        check_choice("bootstrap", self.bootstrap, get_args(BootstrapScheme))
        check_choice("guards", self.guards, (False, True))
        check_choice("undersmooth", self.undersmooth, (False, True))
        check_choice("progress", self.progress, (None, False, True))
        check_count("seed", self.seed, least=0)
        check_count("nboot", self.nboot, least=_FEWEST_DRAWS)
        check_count("n_jobs", self.n_jobs, least=-1024)
        if self.nmulti is not None:
            check_count("nmulti", self.nmulti)
        if self.block_length is not None:
            check_count("block_length", self.block_length)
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
    def kernel_options(self) -> dict[str, Any]:
        """The shared options that give bandwidths their meaning."""
        return {name: getattr(self, name) for name in KERNEL_OPTIONS}

    def working(self) -> AbstractContextManager[None]:
        """A context in which work runs under this call's `n_jobs` and `progress`."""
        return parallel.working(n_jobs=self.n_jobs, progress=self.progress)


def read_options(
    arguments: Mapping[str, Any], bwtypes: Sequence[BandwidthType] = get_args(BandwidthType)
) -> Options:
    """The shared options among a call's arguments. An estimator passes its `locals()`.

    The kernel and bootstrap options are None unless given. A `Bandwidth` in `bws` then supplies
    the kernels that it was chosen with. `bwtypes` are those that this estimator can use.
    """
    bws = arguments.get("bws")
    given = {each.name: arguments[each.name] for each in fields(Options) if each.name in arguments}
    for name in KERNEL_OPTIONS:
        if name in arguments:
            given[name] = adopted(bws, name, given[name])
    if "bwmatrix" not in arguments and adopted(bws, "bwmatrix", None) == "covariance":
        raise ValueError(
            "bws was chosen with bwmatrix='covariance', which this estimator lacks, so its h is "
            "not in the variables' units."
        )
    _check_covariance(arguments)
    for name in (*KERNEL_OPTIONS, *_BOOTSTRAP_OPTIONS):
        if name in given and given[name] is None:
            del given[name]
    options = Options(**given)
    if options.bwtype != "fixed":
        _check_neighbours(options, bwtypes)
    return options


def adopted(bws: object, option: str, given: Value | None) -> Value | None:
    """An option as given, or else as stored in `bws`. The two must not contradict each other."""
    if not isinstance(bws, Bandwidth):
        return given
    if (used := bws.conflict(option, given)) is not None:
        raise ValueError(
            f"{option}={given!r}, but bws was chosen with {option}={used!r}. "
            "To use its numbers regardless, pass its .values."
        )
    return bws.options.get(option) if given is None else given


def _check_covariance(arguments: Mapping[str, Any]) -> None:
    cov_type, clustered = arguments.get("cov_type"), arguments.get("cluster") is not None
    for name in _BOOTSTRAP_OPTIONS:
        if arguments.get(name) is not None and cov_type != "bootstrap":
            raise ValueError(f"{name} applies only with cov_type='bootstrap'.")
    if clustered and arguments.get("bootstrap") == "block":
        raise ValueError("bootstrap='block' cannot keep clusters whole. Use 'pairs' or 'wild'.")
    if clustered and cov_type == "asymptotic":
        raise ValueError("cov_type='asymptotic' assumes independent rows, so it takes no cluster.")


def _check_neighbours(options: Options, bwtypes: Sequence[BandwidthType]) -> None:
    """Refuse nearest neighbours wherever only a fixed bandwidth has a meaning."""
    bwtype = f"bwtype={options.bwtype!r}"
    if options.bwtype not in bwtypes:
        usable = " or ".join(f"bwtype={each!r}" for each in bwtypes)
        raise ValueError(f"{bwtype} is not for this estimator. Use {usable}.")
    if options.bwmethod is not None and not str(options.bwmethod).startswith("cv."):
        raise ValueError(
            f"{bwtype} needs a number of neighbours, which bwmethod={options.bwmethod!r} does not "
            "give. Use cross-validation, or give bws."
        )
