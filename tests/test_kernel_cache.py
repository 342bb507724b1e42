"""A cached kernel is reused exactly when nothing that was compiled into it has changed."""

import subprocess
import sys

SOURCES = {
    "__init__.py": "",
    "settings.py": "OFFSET = 10",
    "compiled/__init__.py": "",
    "compiled/inner.py": """
from betahat.numerics.compiled.jit import inlined
@inlined
def get_slope(): return 2
""",
    "compiled/helper.py": """
from betahat.numerics.compiled.jit import kernel
from example.compiled.inner import get_slope
@kernel
def scale_value(x): return get_slope() * x
""",
    "compiled/outer.py": """
from betahat.numerics.compiled.jit import kernel
from example.compiled.helper import scale_value
from example.settings import OFFSET
@kernel
def evaluate_line(x): return OFFSET + scale_value(x)
""",
}
PROGRAM = """
import sys, betahat
betahat.__version__ = sys.argv[1]
from example.compiled.outer import evaluate_line
print(evaluate_line(1), len(evaluate_line.stats.cache_hits))
"""
HASH_KERNELS = """
import importlib, pkgutil
from betahat.numerics import compiled
from betahat.numerics.compiled.jit import _hash_dependencies
modules = [each.name for each in pkgutil.iter_modules(compiled.__path__, compiled.__name__ + ".")]
for name in {order}(modules):
    importlib.import_module(name)
print([_hash_dependencies(name).hex() for name in modules])
"""


def test_kernel_is_recompiled_only_when_a_dependency_changes(tmp_path):
    def write_source(name, text):
        path = tmp_path / "example" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)

    def run_kernel(version="1"):
        """Return the kernel's result, and whether it came from the cache."""
        printed = subprocess.check_output(
            [sys.executable, "-B", "-c", PROGRAM, version], cwd=tmp_path
        )
        result, hit_count = map(int, printed.split())
        return result, bool(hit_count)

    for name, text in SOURCES.items():
        write_source(name, text)
    assert run_kernel() == (12, False)
    write_source("settings.py", "OFFSET = 10\nUNUSED = 1")
    assert run_kernel() == (12, True)
    write_source("compiled/inner.py", SOURCES["compiled/inner.py"].replace("2", "3"))
    assert run_kernel() == (13, False)
    write_source("settings.py", "OFFSET = 20")
    assert run_kernel() == (23, False)
    assert run_kernel(version="2") == (23, False)


def test_cache_keys_are_the_same_in_every_process():
    first, second = (
        subprocess.check_output([sys.executable, "-c", HASH_KERNELS.format(order=order)])
        for order in ("list", "reversed")
    )
    assert first == second
