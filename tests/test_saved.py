"""Files written by released versions must keep opening, whole. Never write them again."""

import json
from pathlib import Path

import pytest

import betahat as bh
from tests.support import CARS, close

SAVED = Path(__file__).parent / "saved"


@pytest.mark.parametrize("path", sorted(SAVED.glob("version*/*.json")), ids=lambda path: path.stem)
def test_a_released_file_opens_and_predicts_as_it_did(path):
    expected = json.loads((SAVED / "expected.json").read_text())[f"{path.parent.name}/{path.stem}"]
    fit = bh.load(path)
    found = fit.augment(bh.read(CARS)[10:13]).to_dict(as_series=False)
    for name, values in expected["augment"].items():
        assert found[name] == (values if isinstance(values[0], str) else pytest.approx(values))
    close(fit.terms["estimate", "std_error"].to_numpy(), expected["terms"], 1e-12)
    assert fit.recipe.text in " ".join(str(fit).split())


def test_long_arrays_come_back_to_the_bit(tmp_path):
    fit = bh.ols("price ~ make + width", CARS)
    fit.save(tmp_path / "m.json")
    assert "base64" in (tmp_path / "m.json").read_text()
    assert (bh.load(tmp_path / "m.json").cov == fit.cov).all()
