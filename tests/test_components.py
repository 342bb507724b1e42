import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn import decomposition

import betahat as bh
from betahat.numerics import samples
from tests.support import REFERENCE, close, column, near, reference, sample


def cases(*kinds):
    return reference("cases/components.json", keep=lambda case: case["kind"] in kinds)


def arc(rows, seed):
    random = np.random.default_rng(seed)
    t = random.uniform(-2, 2, rows)
    return {
        "X": np.column_stack([np.sin(t), np.cos(t), t**2 / 3 + t / 2])
        + 0.03 * random.normal(size=(rows, 3))
    }


@pytest.mark.parametrize("case", cases("pca"))
def test_prcomp(case, either_path):
    expected, data = case["expected"], bh.read(REFERENCE / case["data"])
    fit = bh.pca(case["formula"], data, scale=case["options"]["scale"])
    near(np.sqrt(fit.variances), expected["sdev"])
    near(fit.path["share"], expected["variance_ratio"])
    near(fit.loadings, expected["loadings"], 1e-8)
    near(fit.transform(data[:10]), expected["scores_first_rows"], 1e-8)
    near(fit.inverse_transform(fit.transform()), data[expected["columns"]].to_numpy())


@pytest.mark.parametrize("case", cases("pcr", "plsr"))
def test_the_pls_package(case, either_path):
    options, expected, data = case["options"], case["expected"], bh.read(REFERENCE / case["data"])
    model, rows = bh.pcr if case["kind"] == "pcr" else bh.pls, options["n_train"]
    fit = model(case["formula"], data[:rows], components=options["ncomp"], scale=options["scale"])
    near(
        np.diff(fit.path["variance_share"])[: options["ncomp"]], expected["x_variance_ratio"], 1e-8
    )
    for k in range(options["ncomp"]):
        own = fit.at(components=k + 1)
        near(own.predict(data[rows:]).reshape(len(data) - rows, -1), expected["predict"][k], 1e-8)
        near(np.sqrt(np.mean(own.residuals**2, axis=0)).ravel(), expected["train_rmse"][k], 1e-8)


@pytest.mark.parametrize(("shift", "kind"), [(0, float), (1e9, float), (1e4, np.float32)])
def test_far_from_the_origin(shift, kind, either_path):
    i = np.arange(40)
    data = {"a": (i % 5 + shift).astype(kind), "b": (i * i % 7 + shift).astype(kind)}
    close(bh.pca("~ a + b", data, scale=False).variances, [2.167017872, 1.90926418])


@pytest.mark.parametrize("shape", [(30, 400), (900, 600)])
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("largest", [20, 2500])
def test_wide_and_sparse(shape, storage, largest, monkeypatch):
    monkeypatch.setattr(samples, "_LARGEST_EIGENPROBLEM", largest)
    x = np.random.default_rng(0).exponential(size=shape) ** 3
    x *= x > 1
    fit, peer = (
        bh.pca("~ X", {"X": storage(x)}, components=4, scale=False),
        decomposition.PCA(4, svd_solver="full"),
    )
    near(np.abs(fit.transform()), np.abs(peer.fit_transform(x)), 1e-8)
    close(fit.variances, peer.explained_variance_)


def test_a_share_of_the_variance():
    assert [bh.pca("~ X", arc(99, 0), components=s).stats["components"] for s in (0.3, 0.9, 1)] == [
        1,
        2,
        1,
    ]


@pytest.mark.parametrize("formula", ["y ~ x * g + z", "y + w ~ x + z + h"])
def test_all_the_components_are_least_squares(formula):
    data = sample()
    full = bh.ols(formula, data, weights="firm")
    for model in (bh.pcr, bh.pls):
        near(
            column(
                model(formula, data, components=len(full.design.coding.names) - 1, weights="firm")
            ),
            column(full),
        )


@pytest.mark.parametrize("model", [bh.pcr, bh.pls])
@pytest.mark.parametrize("columns", [8, 200])
def test_the_number_of_components_by_cross_validation(model, columns):
    random = np.random.default_rng(0)
    latent = random.normal(size=(60, 2))
    x = latent @ random.normal(size=(2, columns)) + 0.1 * random.normal(size=(60, columns))
    data = {
        "X": x,
        "y": latent.sum(axis=1) + 0.3 * random.normal(size=60),
        "fold": np.arange(60) % 5,
    }
    fit = model("y ~ X", data, folds="fold", rule="1se")
    assert 1 <= fit.stats["components"] <= 2
    close(fit.path["cv_error"][3], bh.cross_validate(fit.at(3), folds="fold").stats["mse"])


@pytest.mark.parametrize(("kernel", "theirs"), [("rbf", "rbf"), ("polynomial", "poly")])
def test_kernel_pca_is_exact_on_few_rows_and_close_on_many(kernel, theirs, either_path):
    data, new = arc(200, 0), arc(20, 1)
    data["X"] -= data["X"].mean(axis=0)
    options = {"components": 3, "kernel": kernel, "gamma": 0.5, "scale": False}
    peer = decomposition.KernelPCA(3, kernel=theirs, gamma=0.5, degree=2).fit(data["X"])
    expected = np.abs(peer.transform(new["X"]))
    near(np.abs(bh.kernel_pca("~ X", data, **options).transform(new)), expected, 1e-7)
    near(np.abs(bh.kernel_pca("~ X", data, landmarks=60, **options).transform(new)), expected, 1e-2)


@pytest.mark.neural
def test_a_linear_autoencoder_finds_the_principal_subspace():
    random = np.random.default_rng(0)
    data = {
        "X": random.normal(size=(250, 5))
        * [3, 2, 1, 0.5, 0.3]
        @ np.linalg.qr(random.normal(size=(5, 5)))[0]
    }
    fit = bh.autoencoder("~ X", data, hidden=(), scale=False)
    spanned = np.linalg.qr((fit.inverse_transform(np.eye(2)) - fit.inverse_transform([[0, 0]])).T)[
        0
    ]
    loadings = bh.pca("~ X", data, components=2, scale=False).loadings
    near(spanned @ spanned.T, loadings @ loadings.T, 1e-3)


def test_kernel_components_tell_rings_apart_where_straight_ones_cannot():
    random = np.random.default_rng(0)
    angle, outer = random.uniform(0, 7, 400), random.integers(2, size=400)
    radius = 1 + 2 * outer + 0.1 * random.normal(size=400)
    data = {"a": radius * np.cos(angle), "b": radius * np.sin(angle), "outer": outer}

    def accuracy(features):
        fit = bh.classify("outer ~ a + b", data, method="threshold", features=features)
        return bh.cross_validate(fit, folds=4).stats["accuracy"]

    assert accuracy("kernel_pca(components=4)") > 0.98
    assert accuracy("pca") < 0.8


@pytest.mark.neural
def test_an_autoencoder_rebuilds_new_curved_rows_better_than_pca():
    def error(fit):
        return bh.evaluate(fit, arc(300, 1)).stats["reconstruction_error"]

    assert error(bh.autoencoder("~ X", arc(500, 0), components=1)) < 0.5 * error(
        bh.pca("~ X", arc(500, 0), components=1)
    )


@pytest.mark.neural
def test_the_last_layer_beats_a_line_and_predicts_without_pytorch(tmp_path):
    def curved(seed):
        a, b, noise = np.random.default_rng(seed).normal(size=(3, 1500))
        return {"a": a, "b": b, "y": np.sin(2 * a) + a * b + 0.2 * noise, "k": a * b > 0}

    fit = bh.last_layer("y ~ a + b", curved(0))
    assert (
        bh.evaluate(fit, curved(1)).stats["mse"]
        < 0.1 * bh.evaluate(bh.ols("y ~ a + b", curved(0)), curved(1)).stats["mse"]
    )
    assert fit.terms["p_value"].null_count() == fit.terms.height
    assert (
        bh.evaluate(bh.last_layer("k ~ a + b", curved(0), steps=500), curved(1)).stats["accuracy"]
        > 0.95
    )
    fit.save(tmp_path / "m.json")
    script = """
import sys; sys.modules["torch"] = None
import betahat as bh
print(bh.load(sys.argv[1]).predict({"a": [0.5], "b": [1]})[0])
bh.last_layer("y ~ a", {"a": [1], "y": [1]})
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "m.json"], capture_output=True, text=True
    )
    close([float(done.stdout)], fit.predict({"a": [0.5], "b": [1]}))
    assert "betahat[neural]" in done.stderr


def test_features_are_learnt_in_each_fold_and_saved(tmp_path, either_path):
    data = sample().with_columns(fold=np.arange(300) % 3)
    fit = bh.ols("y ~ x + z + g + h", data, features=bh.pca("~ x + z + g", data[:50], components=2))
    assert list(fit.coef)[:4] == ["Intercept", "pc1", "pc2", "h[T.q]"]
    found = bh.cross_validate(fit, folds="fold").predictions.filter(fold=0)["prediction"]
    pca = bh.pca("~ x + z + g", data, components=2, where="fold != 0")
    scored = data.hstack(pca.augment()["pc1", "pc2"])
    near(
        found, bh.ols("y ~ pc1 + pc2 + h", scored, where="fold != 0").predict(scored.filter(fold=0))
    )
    fit.save(tmp_path / "m.json")
    loaded, strange = bh.load(tmp_path / "m.json"), data[:2].with_columns(g=pl.Series(["a", "new"]))
    near(loaded.predict(data), fit.fitted)
    near(
        bh.cross_validate(loaded, folds="fold", data=data).predictions.filter(fold=0)["prediction"],
        found,
    )
    assert loaded.augment(strange)["status"].to_list() == ["ok", "unseen level"]
    with pytest.raises(bh.BetahatError, match="g is 'new'"):
        loaded.predict(strange)


def test_features_as_text_by_group_and_from_the_response(capsys, tmp_path):
    data = sample()
    fit = bh.ols("y ~ x + z + w", data, features="pca(components=2)", by="g")
    near(
        fit["b"].predict(data),
        bh.pcr("y ~ x + z + w", data, components=2, where="g == 'b'").predict(data),
    )
    bh.lasso("y ~ x + z", data, features="kernel_pca(components=5)", folds=3).save(
        tmp_path / "m.json"
    )
    assert "holds 300 rows" in capsys.readouterr().err
    with pytest.raises(bh.BetahatError, match="made from the response"):
        bh.ols("y ~ x", data, features=bh.pca("~ x + y", data))
