import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

import betahat as bh
from betahat.reporting import page
from tests.support import CARS, sample

NAMES = {"x": "<script>", "z": "$\\frac{$", "g": "_g"}


@pytest.fixture
def awkward():
    return bh.ols("y ~ `<script>` + `$\\\\frac{$` + _g", sample().rename(NAMES))


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
@pytest.mark.parametrize("width", [500, 1200])
def test_the_report_in_a_browser(awkward, tmp_path, width):
    bh.report(awkward, path := tmp_path / "report.html")
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking "
        "disable-component-update disable-sync enable-logging=stderr dump-dom"
    )
    flags += " no-sandbox" * (os.geteuid() == 0)
    own = [
        f"--user-data-dir={tmp_path}/profile",
        f"--log-net-log={tmp_path}/net.json",
        f"--window-size={width},900",
    ]
    done = subprocess.run(
        ["chromium", *(f"--{flag}" for flag in flags.split()), *own, path.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ">&lt;script&gt;</td>" in done.stdout
    assert "<script" not in done.stdout
    assert (
        done.stdout.index('class="verdict')
        < done.stdout.index("<table")
        < done.stdout.index("<img")
    )
    assert ":CONSOLE" not in done.stderr
    # A request from a page on disk has a null initiator; the browser's own have none.
    events = json.loads((tmp_path / "net.json").read_text())["events"]
    assert not [e for e in events if e.get("params", {}).get("initiator") in ("null", "file://")]
    assert all(
        target.startswith("data:") for target in re.findall(r'(?:src|href)="([^"]*)"', done.stdout)
    )


@pytest.mark.parametrize("kind", ["fit", "partial", "coefficients", "leverage"])
def test_names_are_not_mathematics(awkward, kind):
    bh.plot(awkward, kind=kind).savefig(image := io.StringIO(), format="svg")
    assert ("$\\frac{$ -->" in image.getvalue().replace("\\$", "$")) == (
        kind in ("partial", "coefficients")
    )


def test_several_fits_on_given_axes():
    ax = Figure().add_subplot()
    assert (
        bh.plot([bh.ols("price ~ width", CARS), bh.robust("price ~ width", CARS)], ax=ax)
        is ax.figure
    )
    assert [text.get_text() for text in ax.get_legend().texts] == [
        "Least squares",
        "Robust regression (MM)",
    ]


def test_large_data_is_sampled_with_its_extremes():
    x, y = np.random.default_rng(0).normal(size=(2, 100_000))
    y[54_321] = 99
    shown = bh.plot(bh.ols("y ~ x", {"x": x, "y": y})).axes[0].collections[0].get_offsets()
    assert len(shown) < 4000
    assert shown[:, 1].max() == 99


def test_the_commands(command, tmp_path):
    command("robust", "price ~ width", CARS, "--save", "r.json", "--report", "r.html")
    command("quantile", "price ~ width", CARS, "--tau", "0.5", "--save", "q.json")
    assert "Robust regression" in (tmp_path / "r.html").read_text()
    assert (
        len(json.loads(command("compare", "r.json", "q.json", "price ~ width", CARS, "--json").out))
        == 3
    )
    assert command("table", "r.json", "q.json", "--format", "markdown").out.startswith(
        "|  | r | q |"
    )
    command("plot", "r.json", "q.json", CARS, "--out", "fit.png")
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(command("check", "price ~ width", CARS, "--json").out)["findings"]
    assert "--strict" in command("check", "price ~ width", CARS, "--strict", status=1).err
    assert "also an input" in command("show", "r.json", "--report", "r.json", status=1).err
    assert "leaf 1" in command("tree", "price ~ width + make", CARS, "--method", "m5p").out
    command(
        "lasso",
        "price ~ width + height",
        CARS,
        "--folds",
        5,
        "--no-standardize",
        "--penalty-factors",
        "width=0",
    )
    command("elastic_net", "price ~ width + height", CARS, "--features", "pca(components=1)")
    command("arima", "width ~ 1", CARS, "--order", "1,0,0", "--save", "a.json")
    assert len(json.loads(command("forecast", "a.json", 3, "--json").out)) == 3


@pytest.fixture
def render_report(tmp_path):
    def render(fit):
        bh.report(fit, tmp_path / "report.html")
        return re.sub(r"base64,[^\"]*", "", (tmp_path / "report.html").read_text())

    return render


@pytest.fixture
def without_plots(monkeypatch):
    monkeypatch.setattr(page, "kinds_for", lambda fit, has_rows: [])


def test_the_held_out_score_is_from_every_row(render_report, without_plots):
    random = np.random.default_rng(0)
    level = random.integers(400, size=6000)
    data = {"level": level, "y": level % 7 + random.normal(size=6000)}
    fit = bh.ols("y ~ C(level)", data)
    assert bh.cross_validate(fit, folds=5).printout().tables[0].html() in render_report(fit)


def test_the_report_holds_out_whole_clusters(render_report, without_plots):
    fit = bh.ols("y ~ x", sample().with_columns(pl.col("firm") % 4), cluster="firm")
    assert "4-fold cross-validation, grouped by firm" in render_report(fit)


@pytest.mark.parametrize("model", [bh.ols, bh.robust])
def test_a_negative_held_out_r2_is_in_the_verdict(model, render_report, without_plots):
    values = np.random.default_rng(4).normal(size=(80, 7))
    data = {"X": values[:, 1:], "y": values[:, 0]}
    fit = model("y ~ X", data)
    assert bh.cross_validate(fit, folds=5).stats["r2"] < 0
    assert 'verdict troubled">The model predicts held-out rows worse' in render_report(fit)
    sound = model("y ~ X", data | {"y": values[:, :3].sum(axis=1)})
    assert 'class="verdict"' in render_report(sound)


def test_an_omitted_section_gives_its_reason(render_report):
    data = sample()
    text = render_report(
        bh.classify("cut(y, 3) ~ X", {"y": data["y"], "X": data["x", "z"].to_numpy()})
    )
    assert "Not measured. Each fold would learn other classes" in text
    assert "No partial plot. Partial effects need" in text
    assert "verdict troubled" in text


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_the_report_quotes_no_cell_or_path(render_report, without_plots, tmp_path):
    x = np.append(np.linspace(0.123456, 1, 59), 30)
    data = sample(60).with_columns(
        x=x, note=pl.lit("private"), cost=np.where(np.arange(60) == 9, -8642.5, 1 + x)
    )
    data.write_csv(path := tmp_path / "private.csv")
    # The mean of x rises without any fold but the last row's, which makes the log undefined.
    failing_folds = bh.ols(f"y ~ log(center(x) + {x.mean() - 0.12})", path)
    assert "x = 0.1" in str(bh.cross_validate(failing_folds, folds=5).notes)
    for fit in (failing_folds, bh.glm("cost ~ z", path, family="gamma", by="g")):
        assert not re.search(r"private|x = 0\.1|8642", render_report(fit))


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_degenerate_fits_are_reported_and_tabulated(render_report):
    data = sample(60).with_columns(exact=2 * pl.col("x") + 1, event=pl.col("x") > 0)
    fits = [
        bh.ols("exact ~ x", data),
        bh.ols("y ~ g", data, cluster="g"),
        bh.glm("event ~ x", data, family="binomial"),
        bh.glm("w ~ x", data, family="gamma", max_iterations=1),
    ]
    for fit in fits:
        assert fit.terms["p_value"].null_count()
        text = render_report(fit)
        assert "verdict troubled" in text
        assert 'alt="Plot: coefficients"' in text
    assert "nan" not in bh.table(fits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "residuals", "term": "x"}, "term applies only to kind='partial'"),
        ({"term": ["x", "z"]}, "term must be the name of one input"),
        ({"term": ""}, "not one of the inputs"),
        ({"ax": Figure()}, "ax must be one matplotlib Axes"),
        ({"kind": "coefficients", "data": sample(seed=1)}, "has changed"),
    ],
)
def test_plot_refuses_options_that_cannot_apply(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.plot(bh.ols("y ~ x + z", sample()), **options)


def test_term_implies_a_partial_plot():
    assert [ax.get_xlabel() for ax in bh.plot(bh.ols("y ~ x + z", sample()), term="z").axes] == [
        "z"
    ]


def test_the_confusion_plot_counts_only_the_rows_used():
    fit = bh.glm("I(y > 0) ~ x", sample(), family="binomial", where="z > 3", cluster="firm")
    counts = [int(text.get_text()) for text in bh.plot(fit, kind="confusion").axes[0].texts]
    assert sum(counts) == fit.stats["nobs"]


@pytest.mark.parametrize("format", ["text", "markdown", "html", "latex"])
def test_table_marks_naive_errors(format):
    plain, selected = (model("price ~ width + height", CARS) for model in (bh.ols, bh.select))
    assert bh.table({"a": plain, "b": selected}, format=format).count("naive") == 1
    assert "naive" not in bh.table([plain], format=format)
