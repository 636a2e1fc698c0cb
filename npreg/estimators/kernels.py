"""The textbook constants of the continuous kernels."""

from typing import NamedTuple

from npreg.engine import profiles
from npreg.fitting.options import ContinuousKernel, KernelOrder, Options


class KernelProperties(NamedTuple):
    """What `kernel_properties` returns."""

    order: int
    variance: float
    leading_moment: float
    roughness: float
    efficiency: float
    support: tuple[float, float]


def kernel_properties(
    ckertype: ContinuousKernel = "gaussian", ckerorder: KernelOrder = 2
) -> KernelProperties:
    """The constants of a continuous kernel K of order r.

    Parameters
    ----------
    ckertype, ckerorder
        The kernel and its order.

    Returns
    -------
    KernelProperties
        `order` r; `variance` ∫u²K, which is 0 past the second order; `leading_moment`
        μ = ∫uʳK; `roughness` R = ∫K²; `support`; and `efficiency`, the Epanechnikov kernel's
        R·abs(μ)^(1/r) at this order over K's: the share of K's rows with which that kernel
        reaches the same integrated squared error.

    References
    ----------
    Silverman (1986), *Density Estimation for Statistics and Data Analysis*.

    Examples
    --------
    >>> gaussian = kernel_properties("gaussian")
    >>> round(gaussian.roughness, 4), round(gaussian.efficiency, 4)
    (0.2821, 0.9512)
    """
    order = int(Options(ckertype=ckertype, ckerorder=ckerorder).ckerorder)  # checks both
    kernel, reference = (profiles.kernel_profile(name, order) for name in (ckertype, "epan2"))

    def cost(profile: profiles.Profile) -> float:
        return profiles.roughness(profile) * abs(profiles.moment(profile, order)) ** (1 / order)

    leading = profiles.moment(kernel, order)
    return KernelProperties(
        order,
        leading if order == 2 else 0.0,
        leading,
        profiles.roughness(kernel),
        cost(reference) / cost(kernel),
        (-kernel.support, kernel.support),
    )
