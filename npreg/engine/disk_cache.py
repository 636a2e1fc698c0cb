"""numba's disk cache, made to notice every source file and to survive any fault of the disk.

numba judges a function's compiled code by that function's file alone, though the code holds
whatever it calls and every constant it reads. It also trusts the files that it finds, and raises
when it cannot write. Here a fault of the cache costs a compilation and nothing else.

numba has no public hook for this, so tests/engine/test_disk_cache.py checks that it takes effect.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

import llvmlite
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.serialize import dumps


def cache_on_disk(dispatcher: Any) -> None:
    """Keep a numba function's compiled code between runs, if there is anywhere to keep it."""
    with suppress(Exception):  # for example, no directory that numba tries is writable
        dispatcher._cache = _Cache(dispatcher.py_func)


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = (
            self._impl.locator.get_source_stamp(),
            _digest_of_dependencies(function.__module__),
            np.__version__,
            llvmlite.__version__,
        )
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # a damaged pickle can raise anything
            with suppress(OSError):
                self.flush()  # or saving would fail on the same index
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


class _CheckedFiles(IndexDataCacheFile):
    """Files of compiled code that each say what they hold, under a checksum.

    Damaged machine code would load, and then crash or miscompute. And numba writes its index
    first, so after a full disk or a race the index can point to the code of another version.
    """

    def save(self, key: Any, data: Any) -> None:
        content = dumps((self._source_stamp, key, data))
        super().save(key, (hashlib.sha256(content).digest(), content))

    def load(self, key: Any) -> Any:
        if (found := super().load(key)) is None:
            return None
        checksum, content = found
        if hashlib.sha256(content).digest() != checksum:
            return None
        stamp, stored_key, data = pickle.loads(content)
        return data if (stamp, stored_key) == (self._source_stamp, key) else None


def _digest_of_dependencies(module: str) -> tuple[bytes, ...]:
    """The state of every file that a module may import, by the order of the layers.

    It is taken at import, since the files may be upgraded under a running process.
    """
    if module.startswith("npreg.engine."):
        return _digest("common.py"), _digest("engine")
    if module.startswith("npreg.smoothing."):
        return tuple(map(_digest, ("common.py", "engine", "sampling", "bandwidths", "smoothing")))
    return (_digest("."),)


@cache
def _digest(part: str) -> bytes:
    digest = hashlib.sha256()
    for file in _source_files(files("npreg") / part):
        digest.update(file.read_bytes())
    return digest.digest()


def _source_files(path: Traversable) -> Iterator[Traversable]:
    if path.name.endswith(".py") and path.is_file():
        yield path
    elif path.name != "__pycache__" and path.is_dir():
        for child in sorted(path.iterdir(), key=lambda child: child.name):
            yield from _source_files(child)
