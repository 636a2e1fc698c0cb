"""Each layer imports only from those before it, and each outside library has its place."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import npreg

ROOT = Path(npreg.__file__).parent
LAYERS = [
    "common",
    "engine",
    "methods",
    "data",
    "results",
    "models",
    "rbridge",
    "sklearn",
    "__init__",
]
HOMES = {
    "formulaic": {"data"},
    "rpy2": {"rbridge"},
    "numba": {"engine"},  # whose `compiled` works on a read-only install
    "sklearn": {"sklearn"},
    "pandas": set(LAYERS[3:]),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")


@pytest.mark.parametrize("layer", LAYERS)
def test_import_direction(layer):
    paths = [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")]
    assert paths
    for path in paths:
        for package, *rest in imports(path):
            if package == "npreg" and rest:
                assert LAYERS.index(rest[0]) <= LAYERS.index(layer), f"{path.name} imports {rest}"
            assert layer in HOMES.get(package, LAYERS), f"{path.name} imports {package}"


def test_import_leaves_slow_libraries_alone():
    slow = {"statsmodels", "matplotlib", "scipy.stats", "rpy2", "sklearn", "joblib"}
    code = f"import sys, npreg; print(sorted({slow} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
