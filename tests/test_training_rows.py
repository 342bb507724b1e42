"""data= must be the rows that were fitted, in every column that the fit used."""

import numpy as np
import polars as pl
import pytest

import betahat as bh
from tests.support import sample

DATA = sample(120).with_columns(
    count=pl.col("y").abs().round(),
    exposure=pl.col("w") + 1,
    day=np.datetime64("2024-01-01") + np.arange(120).astype("m8[D]"),
)
TOOLS = {
    "influence": bh.influence,
    "check": bh.check,
    "anova": bh.anova,
    "cross_validate": bh.cross_validate,
    "residual_tests": bh.residual_tests,
    "residuals_of": lambda fit, data: fit.residuals_of("pearson", data),
    "plot": lambda fit, data: bh.plot(fit, kind="residuals", data=data),
    "report": lambda fit, data: bh.report(fit, "page.html", data=data),
}


@pytest.fixture(scope="module")
def saved_fit(tmp_path_factory):
    path = tmp_path_factory.mktemp("fit") / "model.json"
    options = {"weights": "w", "offset": "log(exposure)", "cluster": "firm"}
    bh.glm("count ~ x + g + day", DATA, family="poisson", **options).save(path)
    return bh.load(path)


@pytest.mark.parametrize("tool", TOOLS)
def test_one_changed_cell_is_refused(saved_fit, tool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("count", "x", "g", "day", "w", "exposure", "firm"):
        other = next(value for value in DATA[name] if value != DATA[name][100])
        changed = DATA.with_columns(DATA[name].clone().scatter(100, other))
        with pytest.raises(bh.BetahatError, match="changed"):
            TOOLS[tool](saved_fit, data=changed)


@pytest.mark.parametrize("kind", ["pandas", "csv", "reordered"])
def test_same_rows_in_another_container_are_accepted(saved_fit, either_path, kind, tmp_path):
    DATA.write_csv(tmp_path / "data.csv")
    data = {
        "pandas": DATA.to_pandas(),
        "csv": tmp_path / "data.csv",
        "reordered": DATA[DATA.columns[::-1]].with_columns(z=0),
    }[kind]
    assert np.isfinite(saved_fit.residuals_of("pearson", data)).all()


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_column_with_a_zero_coefficient_is_compared():
    fit = bh.lasso("y ~ x + w", DATA, penalty=0.5)
    assert fit.coef["w"] == 0
    with pytest.raises(bh.BetahatError, match="changed"):
        fit.residuals_of("response", DATA.with_columns(pl.col("w").reverse()))


def test_late_cluster_label_is_compared():
    data = sample(20_000)
    changed = data.with_columns(data["firm"].clone().scatter(19_000, 99))
    with pytest.raises(bh.BetahatError, match="changed"):
        bh.anova(bh.ols("y ~ x", data, cluster="firm"), data=changed)
