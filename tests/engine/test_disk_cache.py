"""Compiled code is reused while it is current, and no state of the cache breaks a call."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba.core import caching

import npreg
from npreg.engine import disk_cache
from npreg.engine.lanes import compiled

pytestmark = pytest.mark.skipif(numba.config.DISABLE_JIT, reason="nothing is compiled")
STEP = 1


def add_step(number):
    return number + STEP


def new_run():
    """The answer of a function that has nothing in memory, and whether it came from the disk."""
    function = compiled(add_step)
    return function(1), bool(function.stats.cache_hits)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def upgrade(monkeypatch):
    monkeypatch.setitem(globals(), "STEP", 2)
    monkeypatch.setattr(disk_cache, "_digest", lambda part: b"another version")


def disk_is_full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def test_code_is_reused_until_an_upgrade(monkeypatch):
    assert [new_run(), new_run()] == [(2, False), (2, True)]
    upgrade(monkeypatch)
    assert [new_run(), new_run()] == [(3, False), (3, True)]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda content: b"", lambda content: content[:-20], lambda content: b"text", flip_a_bit],
    ids=["empty", "cut short", "overwritten", "one bit"],
)
def test_a_damaged_file_is_replaced(folder, pattern, damage):
    new_run()
    (file,) = folder.rglob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    answer, reused = new_run()
    assert answer == 2
    assert not reused or pattern == "*.nbi"  # an index has bits that mean nothing
    assert new_run() == (2, True)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_file_that_cannot_be_read_or_replaced(folder, pattern):
    new_run()
    (file,) = folder.rglob(pattern)
    file.unlink()
    file.mkdir()
    assert new_run() == (2, False)


def test_no_directory_is_writable(monkeypatch):
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", disk_is_full)
    assert new_run() == (2, False)


def test_a_disk_that_fills_during_an_upgrade_does_not_revive_old_code(monkeypatch):
    new_run()
    upgrade(monkeypatch)
    with monkeypatch.context() as patch:  # the new index fits, and names the old file
        patch.setattr(caching.IndexDataCacheFile, "_save_data", disk_is_full)
        assert new_run() == (3, False)
    assert [new_run(), new_run()] == [(3, False), (3, True)]


def test_an_edit_to_another_file_reaches_compiled_code(folder):
    package = folder / "npreg"
    shutil.copytree(Path(npreg.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    (package / "__init__.py").write_text("")  # which keeps the import short
    (package / "smoothing" / "probe.py").write_text(
        "from npreg.engine.constant import VALUE\n"
        "from npreg.engine.lanes import compiled\n"
        "print(compiled(lambda: VALUE)())\n"
    )
    for value in "12":
        (package / "engine" / "constant.py").write_text(f"VALUE = {value}")
        command = [sys.executable, "-B", "-c", "import npreg.smoothing.probe"]
        environment = os.environ | {"PYTHONPATH": str(folder)}
        assert subprocess.check_output(command, env=environment, cwd=folder).decode()[0] == value
        assert list(folder.rglob("probe*.nbc"))
