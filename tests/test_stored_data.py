import copy
import pickle

import numpy as np
import pytest

import betahat as bh
from tests.support import close


def make_grouped_data():
    random = np.random.default_rng(0)
    return {"y": random.gamma(5, size=80), "x": random.gamma(5, size=80), "g": np.arange(80) // 40}


@pytest.mark.parametrize(
    ("model", "formula", "options", "name", "value"),
    [
        ("glm", "y ~ x", {"family": "poisson"}, "y", -864209),
        ("arima", "y ~ 1", {"order": (1, 0, 0), "time": "t"}, "t", 864209),
        ("arima", "y ~ 1", {"time": "t"}, "t", 864209),
    ],
)
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_failed_groups_error_stays_in_memory(model, formula, options, name, value, tmp_path):
    data = make_grouped_data() | {"t": np.arange(80)}
    data[name][[50, 51]] = value
    fit = getattr(bh, model)(formula, data, by="g", **options)
    for own in (fit, copy.copy(fit), copy.deepcopy(fit)):
        with pytest.raises(bh.BetahatError, match=r"864,?209"):
            own[1]
    fit.save(tmp_path / "fit.json")
    outputs = [str(fit).encode(), pickle.dumps(fit), (tmp_path / "fit.json").read_bytes()]
    assert not any(text in output for output in outputs for text in (b"864209", b"864,209"))
    with pytest.raises(bh.BetahatError, match="omits the cause"):
        bh.load(tmp_path / "fit.json")[1]


@pytest.mark.parametrize(("model", "message"), [("arima", "last state"), ("ols", "rows")])
def test_grouped_save_reports_stored_rows_once(model, message, tmp_path):
    data = make_grouped_data()
    if model == "arima":
        fit = bh.arima("y ~ 1", data, order=(1, 0, 0), by="g")
    else:
        fit = bh.ols("y ~ x", data, features=bh.kernel_pca("~ x", data, components=2), by="g")
    with pytest.warns(bh.BetahatWarning, match=message) as caught:
        fit.save(tmp_path / "fit.json")
    assert len(caught) == 1


@pytest.mark.parametrize("by", [None, "g"])
def test_copies_keep_rows_and_pickles_do_not(by):
    fit = bh.ols("y ~ x", make_grouped_data(), by=by)
    for duplicate in (copy.copy(fit), copy.deepcopy(fit)):
        close(duplicate.residuals, fit.residuals)
    with pytest.raises(bh.BetahatError, match="no longer holds its rows"):
        _ = pickle.loads(pickle.dumps(fit)).residuals


def test_augment_batches_rejects_unknown_option():
    with pytest.raises(bh.BetahatError, match="Did you mean 'level'"):
        bh.ols("y ~ x", make_grouped_data()).augment_batches(None, levl=0.9)
