"""At given bandwidths, every estimator gives the numbers that were recorded."""

import pytest

from tests.frozen_outputs import CASES, TOLERANCE, differences, load

RECORDED = load()


@pytest.mark.parametrize("case", [case for case in CASES if case.exact], ids=lambda case: case.name)
def test_outputs_are_unchanged(case):
    assert not differences(case.outputs(), RECORDED[case.name], TOLERANCE, text=False)


def test_a_small_change_is_noticed():
    recorded = RECORDED["lc, robust"]
    labels, errors = recorded["bse"]
    changed = recorded | {"bse": [labels, [error * (1 + 1e-9) for error in errors]]}
    assert [each.split(":")[0] for each in differences(changed, recorded, TOLERANCE)] == ["bse"]
