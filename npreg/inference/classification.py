"""How well a fit classifies its sample, from its shares [actual class, predicted class]."""

import numpy as np

from npreg.common import Floats


def accuracy(shares: Floats) -> float:
    """The share of the sample that is classified correctly."""
    return float(shares.trace())


def recalls(shares: Floats) -> Floats:
    """The share of each class that is classified correctly; 0 for a class without rows."""
    sizes = shares.sum(axis=1)
    return shares.diagonal() / np.where(sizes > 0, sizes, 1.0)


def mcfadden(shares: Floats) -> float:
    """The McFadden-Puig-Kerschner measure: `accuracy` less the squared shares of the errors."""
    squares = shares**2
    return accuracy(shares) - float(squares.sum() - squares.trace())
