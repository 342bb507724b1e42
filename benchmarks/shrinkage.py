"""The lasso, principal components and subset selection."""

from functools import partial

import numpy as np

import betahat as bh
from benchmarks.harness import Race, workload
from benchmarks.outside import Python, R
from benchmarks.problems import dense, estimates, frame, with_intercept
from betahat.core.threads import thread_count


def sparse_truth(rows, columns, correlation=0.5):
    """Neighbouring columns are correlated, and twenty of them matter."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, columns))
    for j in range(1, columns):
        x[:, j] = correlation * x[:, j - 1] + np.sqrt(1 - correlation**2) * x[:, j]
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    return x, x[:, random.choice(columns, 20, replace=False)] @ random.normal(size=20), random


def lasso_race(rows, columns, family="gaussian"):
    """All have the same folds and penalties, and give the coefficients at the best penalty."""
    from sklearn.linear_model import LassoCV
    from sklearn.model_selection import PredefinedSplit

    x, signal, random = sparse_truth(rows, columns)
    y = signal + 2 * random.normal(size=rows)
    if family == "binomial":
        y = (random.logistic(size=rows) < signal / 2) * 1.0
    folds = np.arange(rows) % 10
    data = {"X": x, "y": y, "fold": folds}
    ours = partial(bh.lasso, "y ~ X", data, family=family, folds="fold", standardize=False)
    grid, split = ours().path["penalty"].to_numpy(), PredefinedSplit(folds)
    arrays = {"x": x, "y": y, "folds": folds, "grid": grid}
    glmnet = (
        f"answer <- as.numeric(coef(cv.glmnet(x, y, family='{family}', lambda=grid, "
        "foldid=folds + 1, standardize=FALSE, parallel=TRUE, thresh=1e-9), s='lambda.min'))"
    )
    adelie = f"""
import adelie as ad
x = np.asfortranarray(x)  # The layout that it is fastest on.
def fit(weights):
    glm = ad.glm.{family}(y, weights=weights / weights.sum())
    return ad.grpnet(x, glm, lmda_path=grid, early_exit=False, progress_bar=False, tol=1e-9)
def loss(fold):
    state, held = fit(1.0 * (folds != fold)), folds == fold
    eta = state.betas @ x[held].T + state.intercepts[:, None]
    if {family == "gaussian"}:
        return ((y[held] - eta) ** 2).sum(axis=1)
    return (np.logaddexp(0, eta) - y[held] * eta).sum(axis=1)
def tuned():
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(cores) as pool:
        state, losses = pool.submit(fit, np.ones(len(y))), pool.map(loss, range(10))
        best, state = np.argmin(sum(losses)), state.result()
    return np.append(state.intercepts[best], state.betas[best].toarray())
"""
    peers = {
        "glmnet": R(glmnet, "library(glmnet); doParallel::registerDoParallel(cores)", **arrays),
        "adelie": Python("answer = tuned()", adelie, **arrays),
    }
    if family == "gaussian":
        import skglm

        def with_skglm():
            def errors(train, test):
                centre, mean = x[train].mean(axis=0), y[train].mean()
                model = skglm.Lasso(fit_intercept=False, tol=1e-5)
                path = model.path(np.asfortranarray(x[train] - centre), y[train] - mean, grid)[1]
                return (((x[test] - centre) @ path + mean - y[test, None]) ** 2).sum(axis=0)

            best = np.argmin(sum(errors(*each) for each in split.split()))
            return with_intercept(skglm.Lasso(grid[best], tol=1e-5).fit(x, y))

        model = LassoCV(alphas=grid, cv=split, n_jobs=thread_count(), tol=1e-4)
        peers |= {"scikit-learn": lambda: with_intercept(model.fit(x, y)), "skglm": with_skglm}
    return Race(lambda: estimates(ours()), peers, 2e-3, repeats=3)


workload("lasso-tall", 10)(partial(lasso_race, 20_000, 500))
workload("lasso-wide", 2)(partial(lasso_race, 300, 10_000))
workload("lasso-logistic", 2)(partial(lasso_race, 10_000, 200, "binomial"))


@workload("pca", 1.4)
def pca():
    from sklearn.decomposition import PCA

    x = dense(200_000, 200)[0]
    peers = {
        "scikit-learn": lambda: PCA(10).fit(x).explained_variance_,
        "intelex": Python(
            "answer = PCA(10).fit(x).explained_variance_",
            "from sklearnex.decomposition import PCA",
            x=x,
        ),
    }
    return Race(lambda: bh.pca("~ X", {"X": x}, components=10, scale=False).variances, peers)


def half_useful(rows, columns):
    data, names = frame(rows, columns)
    x, random = data[names].to_numpy(), np.random.default_rng(3)
    x = x + 0.5 * x[:, :1]
    return (
        x,
        x[:, ::2] @ random.normal(size=(columns + 1) // 2) + 3 * random.normal(size=rows),
        names,
    )


@workload("stepwise", 50)
def stepwise():
    x, y, names = half_useful(100_000, 50)
    data = dict(zip(names, np.ascontiguousarray(x.T), strict=True)) | {"y": y}
    step = R("answer <- coef(step(lm(y ~ ., d), trace=0))", "d <- data.frame(x, y)", x=x, y=y)
    return Race(lambda: estimates(bh.select("y ~ .", data)), {"R step": step}, repeats=1)


@workload("best-subset", 1)
def best_subset():
    x, y, names = half_useful(1000, 30)
    data = dict(zip(names, np.ascontiguousarray(x.T), strict=True)) | {"y": y}
    leaps = R("answer <- summary(regsubsets(x, y, nvmax=30))$rss", "library(leaps)", x=x, y=y)
    return Race(
        lambda: bh.select("y ~ .", data, method="best").path["rss"].to_numpy()[1:], {"leaps": leaps}
    )
