import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def table():
    i = np.arange(1, 41)
    return pd.DataFrame(
        {
            "y": np.sin(i / 5) + 0.3 * np.sin(i**2),
            "x": i / 10,
            "z": np.cos(3 * i),
            "g": np.array(["b", "c", "a"])[i % 3],
            "k": i % 4 * 5,
        }
    )
