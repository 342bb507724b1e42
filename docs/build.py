"""Rebuild the API reference from the docstrings, and the pictures from the manual's examples."""

import contextlib
import inspect
import io
import re
import shutil
import tempfile
from pathlib import Path

import betahat as bh
from betahat.models.help import SHARED
from betahat.results.arima import ArimaFit
from betahat.results.components import Components
from betahat.results.single import SingleFit
from betahat.results.tree import TreeFit

DOCS = Path(__file__).resolve().parent
MEMBERS = {
    ("Every fit", bh.Fit): (
        "terms coef stats cov fitted residuals residuals_of predict augment augment_batches test "
        "derive ratios invert save"
    ),
    ("Fits that have them", SingleFit): "path path_terms at ranking weights initial residual_cov",
    ("Components", Components): "variances loadings transform inverse_transform",
    ("Trees", TreeFit): "tree rules",
    ("Series", ArimaFit): "forecast process",
    (
        "An `Arma` process",
        bh.Arma,
    ): "autocovariance acf pacf psi spectrum simulate ar_roots ma_roots",
}


def entry(name, thing):
    summary, _, options = inspect.getdoc(thing).partition("\n\nArgs:\n")
    if callable(thing) and not (isinstance(thing, type) and name != "Arma"):
        parameters = [
            p.replace(annotation=p.empty)
            for p in inspect.signature(thing).parameters.values()
            if p.name != "self"
        ]
        name += str(inspect.Signature(parameters))
    items = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", options, re.MULTILINE)
    shared = "".join(
        f"\n- `{option}`: {' '.join(text.split())}"
        for option, text in items
        if f"{option}: {text.splitlines()[0]}" not in SHARED
    )
    return f"### `{name}`\n\n{summary}\n{shared}".rstrip() + "\n"


def reference():
    common = re.findall(r"^ {8}(\w+): (.*(?:\n {12}.*)*)", SHARED, re.MULTILINE)
    parts = [
        "# API reference\n\n`python docs/build.py` writes this page from the docstrings.\n",
        "## Shared options\n",
    ]
    parts.append("".join(f"- `{option}`: {' '.join(text.split())}\n" for option, text in common))
    parts += [
        "## Functions and classes\n",
        *(entry(name, getattr(bh, name)) for name in bh.__all__),
    ]
    for (title, owner), names in MEMBERS.items():
        parts += [f"## {title}\n", *(entry(name, getattr(owner, name)) for name in names.split())]
    return "\n".join(parts)


def pictures():
    (DOCS / "images").mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        Path("examples").symlink_to(DOCS.parent / "examples")
        for page in DOCS.glob("*.md"):
            if "savefig" in (text := page.read_text()):
                exec(
                    "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)),
                    {},
                )
        for picture in Path(folder).glob("*.png"):
            shutil.copy(picture, DOCS / "images")


if __name__ == "__main__":
    (DOCS / "reference.md").write_text(reference())
    pictures()
