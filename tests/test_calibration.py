"""A quick run of `tests/calibration.py`."""

import pytest

from tests.calibration import SIMULATORS, count_outcomes


@pytest.mark.parametrize("model", SIMULATORS)
def test_tests_and_intervals_are_honest(model):
    counts = count_outcomes(model, 150)["all"]
    assert counts.tests > 20
    assert counts.tiny_p_values <= counts.tests / 1000
    assert counts.covering >= 0.85 * counts.intervals > 20
