import contextlib
import datetime
import random

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.formula.parser import parse_expression
from betahat.formula.terms import expand, term_label
from tests.support import close, sample


@pytest.mark.parametrize(
    ("right", "terms"),
    [
        ("a*b*c - a:b:c", "1 a b c a:b a:c b:c"),
        ("(a + b + c)^2 - 1", "a b c a:b a:c b:c"),
        ("a/b/c", "1 a a:b a:b:c"),
        ("-1 + a:b + b:a + c", "c a:b"),
        ("0 + . - q + 1", "1 p"),
        (".^2 + my.var", "1 p q my.var p:q"),
        ("a + (b + c - a)", "1 a b c"),
    ],
)
def test_term_algebra(right, terms):
    found = expand(parse_expression(right, "it"), ["p", "q"])
    assert " ".join(["1"] * found.intercept + [term_label(term) for term in found.terms]) == terms


@pytest.mark.parametrize(
    "text",
    [
        "-x ** 2",
        "(-x) ** 2",
        "a - (b - c)",
        "a / (b * c)",
        "2 ** -x",
        "!(a | b) & c",
        "`a\\`b` in ['it\\'s', 2]",
        "f(x, k=[1, 2.0])",
    ],
)
def test_text_survives_parsing(text):
    assert parse_expression(text, "it").text == text


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + * z", r"y ~ x \+ \* z\n {10}\^"),
        ("y ~ log(x", r"'\)' is missing"),
        ("y ~ net cost", "backticks"),
        ("x + z", "response"),
        ("y ~ 2*x", r"I\(2\*x\)"),
        ("y ~ lgo(x)", "Did you mean 'log'"),
        ("y ~ log(g)", "not text"),
        ("y ~ x | g", "no meaning"),
        ("y ~ y + x", "both sides"),
        ("y ~ C(g, base='q')", "not a level"),
        ("y ~ bs(x, dof=4)", "no option 'dof'"),
        ("y ~ " + "I(" * 500 + "x" + ")" * 500, "nested"),
        ("y ~ x" + " + x" * 100_000, "characters"),
        ("y ~ (" + "+".join(f"I(x+{i})" for i in range(60)) + ")^9", "20,000 terms"),
    ],
    ids=lambda text: text[:24],
)
def test_mistakes_are_explained(formula, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols(formula, sample())


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("x < 5 & g in ('a', 'b')", 4),
        ("!(g == 'a') | x == 1", 6),
        ("g not in ['c'] and x % 2 == 0", 4),
        ("v > 0 | x < 3", 7),
        ("!(v > 100)", 6),
        ("day >= '2024-01-04'", 5),
        ("flag", 5),
    ],
)
def test_where(base, where, rows):
    data = base.with_columns(
        v=pl.Series([None, 1, 1, None, 1, 1, 1, 1]),
        day=pl.date_range(datetime.date(2024, 1, 1), datetime.date(2024, 1, 8)),
        flag=pl.col("x") > 3,
    )
    assert bh.ols("y ~ 1", data, where=where).stats["nobs"] == rows


def test_level_order_and_contrasts(base):
    def names(formula, data=base):
        return list(bh.ols(formula, data).coef)[1:]

    assert names("y ~ g", base.with_columns(pl.col("g").replace({"c": "Z"}))) == [
        "g[T.a]",
        "g[T.b]",
    ]
    assert names("y ~ g", base.cast({"g": pl.Enum(list("cab"))})) == ["g[T.a]", "g[T.b]"]
    assert names("y ~ factor(z, base=8)", base.cast({"z": float}))[-1] == "factor(z, base=8)[T.9]"
    assert names("y ~ I(x > 3)") == ["I(x > 3)[T.True]"]
    means = base.group_by("g").agg(pl.col("y").mean()).sort("g")["y"].to_numpy()
    close(
        list(bh.ols("y ~ C(g, contrast='sum')", base).coef.values()),
        [means.mean(), *(means - means.mean())[:2]],
    )
    close(bh.ols("y ~ scale(x)", base).coef["scale(x)"], 1.989285714 * base["x"].std())


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_any_text_gives_a_fit_or_our_error():
    generator, data = (
        random.Random(0),
        sample(30).with_columns(t=np.datetime64("2024-01-01") + np.arange(30)),
    )
    atoms = ["x", "z", "g", "t", "1", "0", "2.5", "'a'", "pi", ".", "[1, 2]", "True", "1e999"]
    calls = [
        "I",
        "C",
        "log",
        "poly",
        "bs",
        "ns",
        "cut",
        "lump",
        "ifelse",
        "clip",
        "scale",
        "offset",
        "fourier",
        "rbf",
        "hinge",
        "is_missing",
        "minimum",
    ]

    def expression(depth):
        choice = generator.random()
        if not depth or choice < 0.3:
            return generator.choice(atoms)
        if choice < 0.65:
            parts = [expression(depth - 1) for _ in range(generator.choice([0, 1, 1, 1, 2, 2, 3]))]
            option = generator.choice(["", "", "", "df=", "period=", "base="])
            parts += [option + expression(0)] * bool(option)
            return f"{generator.choice(calls)}({', '.join(parts)})"
        symbol = generator.choice(["+", "-", "*", "/", ":", "^", "==", "<", "&", "in"])
        return f"({expression(depth - 1)} {symbol} {expression(depth - 1)})"

    fits = 0
    for _ in range(2500):
        formula = f"{generator.choice(['y', 'y', 'y', expression(1)])} ~ {expression(3)}"
        options = generator.choice(
            [{}, {}, {}, {generator.choice(["where", "weights", "cluster"]): expression(1)}]
        )
        print(formula, options)
        with contextlib.suppress(bh.BetahatError):
            fits += len(bh.ols(formula, data, **options).augment(data)) == 30
    assert fits > 200
