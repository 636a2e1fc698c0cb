"""Point masses in a distribution function, which a kernel must neither spread nor cross.

The outcome's line is cut at each atom, and a gap wider than the kernel's reach is opened there.
The atom's rows sit in the middle of their gap. The smooth estimate on that longer line, read
back, steps by the whole mass at the atom, and every quantile within the step is the atom itself.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from npreg.common import Floats
from npreg.engine.axes import Smooth

_CUTOFF = 37.0  # the kernel is below exp(-37) of its peak at the ends of a gap


@dataclass(frozen=True, eq=False)
class Gaps:
    """A gap of one `width` at each of the sorted `atoms`."""

    atoms: Floats
    width: float

    @classmethod
    def for_kernel(cls, atoms: Floats, axis: Smooth, values: Floats) -> Gaps:
        """Gaps that this kernel cannot cross, where `values` are the outcome's."""
        widest = axis.bandwidth * (axis.at_source(values).max() if axis.at_source else 1.0)
        return cls(atoms, 2 * widest * axis.profile.reach(_CUTOFF))

    def sources(self, y: Floats) -> Floats:
        """Where rows with these outcomes lie on the longer line: an atom's, halfway up its gap."""
        half_gaps_passed = self.atoms.searchsorted(y, "left") + self.atoms.searchsorted(y, "right")
        return y + self.width * half_gaps_passed / 2

    def targets(self, y: Floats) -> Floats:
        """Where P(Y ≤ y) is read off: for an atom, at the top of its gap."""
        return y + self.width * self.atoms.searchsorted(y, "right")

    def closed(self, places: Floats) -> Floats:
        """The outcomes at these places on the longer line. A place in a gap gives its atom."""
        starts = self.atoms + self.width * np.arange(len(self.atoms))
        passed = starts.searchsorted(places, "right")
        last_atom = np.append(-np.inf, self.atoms)[passed]
        return np.maximum(places - self.width * passed, last_atom)

    def kernel(self, axis: Smooth) -> Smooth:
        """The same kernel on the longer line, where each row keeps its own bandwidth."""
        return replace(axis, at_source=_StretchAcrossGaps(self, axis)) if axis.at_source else axis


@dataclass(frozen=True, eq=False)
class _StretchAcrossGaps:
    """An axis's adaptive multiplier of h, as a function of places on the longer line."""

    gaps: Gaps
    axis: Smooth

    def __call__(self, places: Floats) -> Floats:
        assert self.axis.at_source
        return self.axis.at_source(self.gaps.closed(places))
