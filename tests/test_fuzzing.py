import pytest

from tests import fuzzing


@pytest.mark.parametrize("target", [fuzzing.formulas, fuzzing.arff, fuzzing.models])
def test_a_result_or_a_clear_error(target, tmp_path):
    assert not list(
        filter(
            None,
            (
                fuzzing.attempt(target, seed, tmp_path)
                for seed in [*range(600), 34588, 35138, 45506, 46801, 59620, 89380, 91500]
            ),
        )
    )
