"""No option is ignored or misread."""

import inspect
import subprocess
import sys

import polars as pl
import pytest

import betahat as bh
from betahat.core.catalogue import MODULES
from tests.support import close, column, sample

FLAGS = [
    (model, name)
    for model in MODULES
    for name, parameter in inspect.signature(getattr(bh, model)).parameters.items()
    if isinstance(parameter.default, bool)
]


@pytest.mark.parametrize(("model", "flag"), FLAGS)
@pytest.mark.parametrize("value", ["no", 0, ["x"], None])
def test_flag_takes_only_a_boolean(model, flag, value):
    with pytest.raises(bh.BetahatError, match=f"{flag} must be True or False"):
        getattr(bh, model)("y ~ x", sample(), **{flag: value})


def test_base_of_a_class_response_is_obeyed():
    data = sample().with_columns(
        k=pl.when(pl.col("y") > 0).then(pl.lit("up")).otherwise(pl.lit("down"))
    )
    plain, reversed_ = (bh.classify(f"{left} ~ x", data) for left in ("k", "C(k, base='up')"))
    close(column(reversed_), -column(plain))
    assert list(bh.classify("C(g, base='c') ~ x", data).coef) == ["a", "b"]
    with pytest.raises(bh.BetahatError, match="also the base"):
        bh.classify("C(k, base='up') ~ x", data, positive="up")
    with pytest.raises(bh.BetahatError, match="is a factor"):
        bh.ols("C(firm, base=3) ~ x", data)


def test_option_that_cannot_apply_is_refused():
    data = sample().with_columns(k=pl.col("y") > 0)
    small, big = bh.ols("y ~ x", data), bh.ols("y ~ x + z", data)
    for option, call in {
        "max_iterations": lambda: bh.classify("k ~ x", data, method="threshold", max_iterations=5),
        "solver": lambda: bh.glm("k ~ x", data, family="binomial", firth=True, solver="gradient"),
        "type=3": lambda: bh.anova(small, big, type=3),
        "test=": lambda: bh.anova(small, big, test="wilks"),
        "give one": lambda: bh.ols("y ~ ns(x, df=5, knots=[0])", data),
        "right must be": lambda: bh.ols("y ~ cut(x, 3, right='no')", data),
        "level=": lambda: bh.classify("k ~ x", data, method="threshold", level=0.5),
        "weight_type": lambda: bh.ols("y ~ x", data, weight_type="frequency"),
    }.items():
        with pytest.raises(bh.BetahatError, match=option):
            call()


def test_back_transformed_prediction_is_called_a_median():
    assert "median" in str(bh.ols("log(w) ~ x", sample()))
    assert "median" not in str(bh.ols("I(w / 100) ~ x", sample()))


@pytest.mark.xdist_group("processes")
def test_models_import_without_docstrings():
    code = f"import betahat as bh; print(sum(callable(getattr(bh, n)) for n in {list(MODULES)}))"
    assert int(subprocess.check_output([sys.executable, "-OO", "-c", code])) == len(MODULES)
