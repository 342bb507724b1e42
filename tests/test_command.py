import json
import os
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import betahat as bh
from betahat.cli.arguments import spell_as_flags
from betahat.results.storage import checksum
from tests.support import CARS, sample

PRICE = "price ~ engine_size + horsepower + width"


def test_fit_save_show_and_predict(command):
    fit = bh.ols(PRICE, CARS)
    printed = command("ols", PRICE, CARS, "--json", "--save", "m.json", "--out", "terms.csv")
    assert json.loads(printed.out) == {
        "terms": fit.terms.to_dicts(),
        "stats": fit.stats,
        "notes": [vars(fit.notes[0])],
    }
    assert "Dropped 6 rows" in printed.err
    assert pl.read_csv("terms.csv").equals(fit.terms)
    assert "906.94" in command("show", "m.json").out
    for name in ("s.csv", "s.tsv", "s.parquet", "s.jsonl"):
        command(
            "predict", "m.json", CARS, "--interval", "prediction", "--keep", "make", "--out", name
        )
        assert bh.read(name).equals(fit.augment(CARS, interval="prediction", keep="make"))
    assert len(json.loads(command("predict", "m.json", CARS, "--json").out)) == 205


def test_anova_and_describe(command):
    command("ols", PRICE, CARS, "--save", "m.json")
    assert (
        command("anova", "m.json", "--type", "1").out
        == command("anova", PRICE, CARS, "--type", "1").out
    )
    assert (
        len(
            json.loads(
                command("anova", "price ~ width", "price ~ width + make", CARS, "--json").out
            )
        )
        == 2
    )
    described = {row["column"]: row for row in json.loads(command("describe", CARS, "--json").out)}
    assert described["price"] == {
        "column": "price",
        "type": "number",
        "missing": 4,
        "values": "5118 to 45400",
    }


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["ols", "price ~ widht", CARS], 1, "Did you mean 'width'"),
        (["ols", PRICE, "nowhere.csv"], 1, "No file matches"),
        (["ols", PRICE, CARS, "--covtype", "HC3"], 2, "covtype"),
        (["ols", PRICE, CARS, "--save", CARS], 1, "also an input"),
        (["ols", PRICE, CARS, "--out", "no/such/terms.csv"], 1, "Cannot write"),
        (
            ["ols", "price ~ width + I(2*width)", CARS, "--strict", "--save", "m.json"],
            1,
            "collinear",
        ),
        (["show", CARS], 1, "not a betahat model"),
    ],
)
def test_mistakes_are_one_message_and_write_nothing(command, arguments, status, message):
    printed = command(*arguments, status=status)
    assert message in printed.err
    assert not printed.out
    assert not list(Path().iterdir())


def test_a_failed_run_leaves_the_old_output(command, large_path):
    sample().filter(pl.col("g") != "c").write_csv("old.csv")
    sample().sort("g").write_csv("new.csv")
    command("ols", "y ~ g", "old.csv", "--save", "m.json")
    Path("out.csv").write_text("precious")
    assert (
        "--unseen missing"
        in command("predict", "m.json", "new.csv", "--out", "out.csv", status=1).err
    )
    assert Path("out.csv").read_text() == "precious"
    assert len(list(Path().iterdir())) == 4


@pytest.fixture
def saved_model(command):
    """m.json, fitted to d.csv."""
    sample().write_csv("d.csv")
    command("ols", "y ~ x + g", "d.csv", "--save", "m.json")


def read_directory():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def run_process(arguments, **options):
    program = [sys.executable, "-m", "betahat", *shlex.split(arguments)]
    return subprocess.run(program, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("ols y~x d.csv --se newey_west --lags 1.7", 2, "whole number"),
        ("forecast m.json 2.5", 2, "whole number"),
        ("anova m.json --type 1.4", 2, "whole number"),
        ("anova m.json --jsn", 2, "the flag --jsn"),
        ("ols y~x d.csv --missing --strict", 2, "the flag --strict"),
        ("ols y~x d.csv --missing -999,-99", 1, "Repeat the flag"),
        ("arima y~1 d.csv --order 1,,0,0", 1, "numbers with commas"),
        ("curve y=a*x d.csv --start a=1 --start a=2", 1, "more than once"),
        ("curve y=a*x d.csv --bounds a=1", 1, "name=low:high"),
        ("cv m.json d.csv --keep g", 1, "--out was not given"),
        ("evaluate m.json d.csv --keep g", 1, "--out was not given"),
        ("evaluate m.json m.json", 1, "followed by the data"),
        ("anova m.json --separator ;", 1, "none was given"),
        ("forecast m.json 2 --dates dmy", 1, "none was given"),
        ("table m.json d.csv", 1, "uses no data"),
        ("predict m.json d.csv --interval none --level 0.9", 1, "--interval is none"),
        ("predict m.json d.csv --json --out p.csv", 1, "not both"),
        ("ols y~x d.csv --save t.json --out ./t.json", 1, "same file"),
        ("ols y~x d.csv --save t.json --report ~/t.json", 1, "same file"),
        ("ols y~x d.csv --save m.json --report missing/r.html", 1, "Cannot write"),
    ],
)
def test_invalid_flags_are_refused(command, saved_model, monkeypatch, arguments, status, message):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    before = read_directory()
    printed = command(*arguments.split(), status=status)
    assert message in printed.err
    assert not printed.out
    assert read_directory() == before


def test_predict_refuses_level_for_a_model_without_intervals(command, saved_model):
    command("classify", "g ~ x", "d.csv", "--save", "c.json")
    assert "no intervals" in command("predict", "c.json", "d.csv", "--level", 0.9, status=1).err


def test_models_and_data_are_told_apart_by_content(command, saved_model):
    sample().write_json("rows.json")
    Path("model").write_bytes(Path("m.json").read_bytes())
    expected = command("evaluate", "m.json", "d.csv").out
    assert command("evaluate", "model", "rows.json").out == expected
    assert command("table", "m.json", "model").out.split()[:2] == ["m", "model"]


@pytest.mark.parametrize(
    "arguments",
    [
        "ols y~x d.csv --save old.json",
        "ols y~x d.csv --out old.json",
        "show m.json --report old.html",
        "predict m.json d.csv --out old.parquet",
        "plot m.json d.csv --out old.svg",
    ],
)
def test_read_only_output_is_refused(command, saved_model, arguments):
    path = Path(arguments.split()[-1])
    path.write_text("approved")
    path.chmod(0o444)
    assert "read-only" in command(*arguments.split(), status=1).err
    assert path.read_text() == "approved"


@pytest.mark.parametrize("name", ["predict", "evaluate", "cv"])
def test_strict_fails_on_unscored_rows(command, saved_model, name):
    command(name, "m.json", "d.csv", "--strict", "--out", "rows.csv")
    is_last = pl.int_range(pl.len()) == pl.len() - 1
    if name == "cv":  # The fold that holds out this level cannot predict it.
        data = sample().with_columns(g=pl.when(is_last).then(pl.lit("rare")).otherwise("g"))
    else:
        data = sample().with_columns(x=pl.when(~is_last).then("x"))
    data.write_csv("new.csv")
    arguments = (name, "y ~ x + g" if name == "cv" else "m.json", "new.csv")
    before = read_directory()
    assert "--strict" in command(*arguments, "--strict", "--out", "rows.csv", status=1).err
    assert read_directory() == before
    command(*arguments)


def test_strict_forecast_fails_on_a_series_with_no_fit(command):
    data = sample().with_columns(id=(pl.int_range(pl.len()) == 0).cast(int))
    data.write_csv("d.csv")
    command("arima", "y ~ 1", "d.csv", "--by", "id", "--order", "1,0,0", "--save", "a.json")
    assert len(json.loads(command("forecast", "a.json", 2, "--json").out)) == 4
    assert "--strict" in command("forecast", "a.json", 2, "--strict", status=1).err


def test_check_takes_the_time_column(command):
    sample().write_csv("d.csv")
    assert "'week'" in command("check", "y ~ x", "d.csv", "--time", "week", status=1).err
    expected = bh.check(bh.ols("y ~ x", "d.csv"), time="row")
    assert command("check", "y ~ x", "d.csv", "--time", "row").out.strip() == str(expected).strip()


def test_weight_type_reaches_a_formula(command):
    sample().with_columns(n=pl.lit(2)).write_csv("d.csv")
    flags = ("--weights", "n", "--weight-type", "frequency", "--json")
    assert json.loads(command("anova", "y ~ x", "d.csv", *flags).out)[-1]["df"] == (
        2 * sample().height - 2
    )


needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
SAVING = "ols y~x d.csv --save m.json --out terms.csv"


@pytest.mark.parametrize("arguments", [SAVING, "predict m.json d.csv"])
def test_closed_pipe_is_quiet_and_replaces_no_file(saved_model, arguments):
    before, (reader, writer) = read_directory(), os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        process = run_process(arguments, stdout=pipe)
    assert (process.returncode, process.stderr) == (141, "")
    assert read_directory() == before


@needs_full_device
@pytest.mark.parametrize("arguments", [SAVING, "predict m.json d.csv", "describe d.csv --json"])
def test_full_standard_output_is_one_message_and_replaces_no_file(saved_model, arguments):
    before = read_directory()
    with Path("/dev/full").open("wb") as device:
        process = run_process(arguments, stdout=device)
    assert process.returncode == 1
    assert process.stderr == "betahat: Cannot write the output: No space left on device.\n"
    assert read_directory() == before


@needs_full_device
@pytest.mark.parametrize("name", ["terms.csv", "terms.parquet"])
def test_failed_later_output_keeps_the_saved_model(command, saved_model, name):
    Path(name).symlink_to("/dev/full")
    before = read_directory()
    printed = command("ols", "y ~ x", "d.csv", "--save", "m.json", "--out", name, status=1)
    assert "No space left" in printed.err
    assert read_directory() == before


def test_redirected_standard_input_is_not_replaced(saved_model):
    with Path("d.csv").open("rb") as file:
        assert "also an input" in run_process("ols y~x - --out d.csv", stdin=file).stderr


def test_command_runs_without_docstrings(command, saved_model):
    environment = os.environ | {"PYTHONOPTIMIZE": "2"}
    process = run_process("ols y~x d.csv", stdout=subprocess.PIPE, env=environment)
    assert process.stdout == command("ols", "y~x", "d.csv").out


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Use unseen='missing' or by=.", "Use --unseen missing or --by."),
        ("order=(1, 0, 1), drift=False", "--order 1,0,1, --no-drift"),
        ("penalty=-0.5 (or firth=True)", "--penalty -0.5 (or --firth)"),
        ("bs(log(x), degree=2) with where='x > 1'", "bs(log(x), degree=2) with --where 'x > 1'"),
    ],
)
def test_messages_spell_options_as_flags(message, expected):
    assert spell_as_flags(message) == expected


def test_users_text_stays_text(command):
    sample().with_columns(pl.col("g").replace({"b": "\x1b[2J<b>", "c": "=1+1"})).rename(
        {"x": "@x"}
    ).write_csv("it's [a].csv")
    assert (
        "\x1b"
        not in command(
            "ols", "y ~ 0 + g + `@x`", "it's [a].csv", "--save", "m.json", "--out", "t.csv"
        ).out
    )
    assert "\n'@x," in Path("t.csv").read_text()
    assert ",'=1+1," in command("predict", "m.json", "it's [a].csv", "--keep", "g").out
    assert "[2J&lt;b&gt;" in bh.load("m.json")._repr_html_()


def test_standard_input_and_version():
    program = [sys.executable, "-m", "betahat"]
    assert b"906.94" in subprocess.check_output(
        [*program, "ols", PRICE, "-"], input=CARS.read_bytes()
    )
    assert subprocess.check_output([*program, "--version"], text=True).strip() == bh.__version__


def test_damaged_and_newer_files(tmp_path, base):
    path = tmp_path / "m.json"
    bh.ols("y ~ log(x)", base).save(path)
    text = path.read_text()
    hostile = json.loads(text.replace("log(x)", "open('m', 'w')"))
    hostile["checksum"] = checksum(hostile["model"])
    cases = {
        text[:200]: "damaged",
        "[" * 99_999: "damaged",
        text.replace("0.95", "0.85"): "changed",
        text.replace('"version": 2', '"version": 3'): "newer",
        json.dumps(hostile): "Not allowed.*open",
    }
    for content, message in cases.items():
        path.write_text(content)
        with pytest.raises(bh.BetahatError, match=message):
            bh.load(path)


def test_a_fit_is_frozen_and_pickles_without_its_rows():
    fit = bh.ols("y ~ x*g", sample(5000))
    with pytest.raises(AttributeError):
        fit.notes = ()
    with pytest.raises(TypeError):
        fit.coef["x"] = 0
    _ = fit.residuals
    pickled = pickle.dumps(fit)
    assert len(pickled) < 20_000
    assert str(pickle.loads(pickled)) == str(fit)
    with pytest.raises(bh.BetahatError, match="no longer holds its rows"):
        _ = pickle.loads(pickled).fitted
