import pickle

import pandas as pd

from npreg.outputs.hypothesis import HypothesisTest


def test_one_statistic():
    test = HypothesisTest("A Test", "All is well.", 5.5424, 0.0025, [("Draws", 399)], ["A note."])
    words = " ".join(str(pickle.loads(pickle.dumps(test))).split())
    for expected in ["Draws: 399", "Test 5.5424 0.003", "Null hypothesis: All is well.", "A note."]:
        assert expected in words


def test_a_row_for_each_term():
    statistic = pd.Series({"x": 1.0, "<g>": 2.0})
    test = HypothesisTest("A Test", "No effect.", statistic, statistic / 10)
    assert test.summary_frame().loc["<g>"].tolist() == [2.0, 0.2]
    assert "<th>&lt;g&gt;</th><td>2.0000</td><td>0.200</td>" in test._repr_html_()
