import sys

import pytest

from npreg.rbridge import load_dataset, session


def test_error_says_how_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "rpy2.robjects", None)
    session._start.cache_clear()
    with pytest.raises(ImportError, match=r"conda install.*install\.packages\('np'\)"):
        load_dataset("wage1")
