"""Each layer imports only from those before it, and nothing shared knows an estimator's name."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import npreg

ROOT = Path(npreg.__file__).parent
ON_ARRAYS = ["common", "engine", "sampling", "bandwidths", "smoothing", "inference"]
SHARED = [*ON_ARRAYS, "data", "outputs", "fitting", "plots", "results"]
LAYERS = [*SHARED, "estimators", "rbridge", "sklearn", "__init__"]
HOMES = {
    "formulaic": {"data"},
    "rpy2": {"rbridge"},
    "numba": {"engine"},  # whose `compiled` works on a read-only install
    "sklearn": {"sklearn"},
    "pandas": set(LAYERS) - set(ON_ARRAYS),
}
# `to_r_script` is a method of results, and hands over to the bridge when it is called.
UPWARD = {("results", "npreg.rbridge.script")}
ESTIMATORS = [name for name in npreg.__all__ if re.fullmatch(r"np\w+|crs|krr\w*", name)]


def files(layer):
    paths = [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")]
    assert paths
    return paths


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path.name} has a relative import"
            yield node.module


def estimators_named(source):
    """In code, messages, comments or docstrings, though not in examples.

    npreg is also the package's name, so it counts only where it is quoted alone or called.
    """
    text = re.sub(r"(?m)^\s*(>>>|\.\.\.) .*$", "", source)
    text = text.replace('files("npreg")', "").replace('thread_name_prefix="npreg"', "")
    others = "|".join(name for name in ESTIMATORS if name != "npreg")
    return re.findall(rf"\b(?:{others})\b|[\"'`]npreg[\"'`]|\bnpreg\(", text)


def test_every_module_is_in_a_layer():
    assert {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")} == {
        *LAYERS
    }


@pytest.mark.parametrize("layer", LAYERS)
def test_import_direction(layer):
    for path in files(layer):
        for module in imports(path):
            package, *rest = module.split(".")
            if package == "npreg" and (layer, module) not in UPWARD:
                # The package itself holds the estimators.
                needed = rest[0] if rest else "estimators"
                assert LAYERS.index(needed) <= LAYERS.index(layer), f"{path.name} imports {module}"
            assert layer in HOMES.get(package, LAYERS), f"{path.name} imports {package}"


@pytest.mark.parametrize("layer", SHARED)
def test_shared_code_names_no_estimator(layer):
    for path in files(layer):
        assert not estimators_named(path.read_text(encoding="utf-8")), path.name


@pytest.mark.parametrize(
    "line",
    [
        'if model.estimator == "crs": pass',
        "if name != 'npreg': pass",
        'raise ValueError("Use npplreg.")',
        "fit = npreg(formula, data)",
        "# as in krr_impute",
    ],
)
def test_a_planted_name_is_found(line):
    assert estimators_named(f"from npreg.common import warn\n{line}\n")


def test_import_leaves_slow_libraries_alone():
    slow = {"statsmodels", "matplotlib", "scipy.stats", "rpy2", "sklearn", "joblib"}
    code = f"import sys, npreg; print(sorted({slow} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
