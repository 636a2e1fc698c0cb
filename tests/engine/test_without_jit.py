"""With NUMBA_DISABLE_JIT=1 the loops run as Python, and give the same numbers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from npreg import crs, npcdens, npreg, npudens, npudist


def sample(rows):
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, rows))
    return {"y": np.sin(x) + noise / 2, "x": x, "z": z, "g": rng.choice(["a", "b"], rows)}


def estimates():
    """Small fits that pass through the direct route, and each kind of grid."""
    few, many = sample(40), sample(1_500)
    return {
        "effects": npreg("y ~ x + g", few, regtype="ll", bws=[0.5, 0.2]).bse,
        "search": npreg("y ~ x", few).fittedvalues,
        "neighbours": npreg("y ~ x", few, bws=[9], bwtype="adaptive_nn").gradients,
        "distribution": npudist("~ x", few, bws=[0.4]).fittedvalues,
        "conditional": npcdens("y ~ x", few, bws=[0.4, 0.4]).criterion("cv.ls"),
        "splines": crs("y ~ x", few, degree=2, segments=1).bse,
        "line": npudens("~ x", many, bws=[0.4]).fittedvalues,
        "plane": npudens("~ x + z", many, bws=[0.6, 0.6]).fittedvalues,
        "window": npudens("~ x", many, bws=[0.4], ckertype="epanechnikov").fittedvalues,
    }


def test_interpreted_loops_agree_with_compiled_ones(tmp_path):
    command = [sys.executable, "-W", "error::RuntimeWarning", __file__, tmp_path / "found.npz"]
    root = Path(__file__).parents[2]
    changes = {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": str(root)}
    subprocess.run(command, env=os.environ | changes, check=True)
    with np.load(tmp_path / "found.npz") as found:
        for name, expected in estimates().items():
            np.testing.assert_allclose(found[name], expected, rtol=1e-8, err_msg=name)


if __name__ == "__main__":
    np.savez(sys.argv[1], **estimates())
