"""How kernels are compiled and cached."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core import caching, event

# Numba freezes a global of these types into the machine code.
_CONSTANT_TYPES = (int, float, complex, str, bytes, tuple, np.ndarray, np.generic)


@cache
def _hash_source(module_name: str) -> bytes:
    return hashlib.sha256(Path(str(sys.modules[module_name].__file__)).read_bytes()).digest()


@cache
def _hash_dependencies(module_name: str) -> bytes:
    """Hash a module's source, its constants, and the modules of its package that it imports from.

    Imports are followed only through sibling modules, since only those hold compiled helpers.
    """
    digest = hashlib.sha256(_hash_source(module_name))
    root, package = module_name.partition(".")[0], module_name.rpartition(".")[0]
    for name, value in vars(sys.modules[module_name]).items():
        if name.startswith("__"):
            continue
        if isinstance(value, _CONSTANT_TYPES):
            digest.update(repr(value.tolist() if isinstance(value, np.ndarray) else value).encode())
            continue
        origin = getattr(value, "__name__" if isinstance(value, ModuleType) else "__module__", None)
        if origin and origin != module_name and origin.partition(".")[0] == root:
            is_sibling = origin.rpartition(".")[0] == package
            digest.update(_hash_dependencies(origin) if is_sibling else _hash_source(origin))
    return digest.digest()


class _KernelCacheImpl(caching.CompileResultCacheImpl):
    """Name a kernel's cache files after the release and all the code that is compiled into it.

    Numba checks only the kernel's own file. A new name is safer than a new stamp in the index,
    which Numba writes before it overwrites the stale machine code.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        versions = f"{sys.modules['betahat'].__version__} {np.__version__}"
        content = versions.encode() + _hash_dependencies(function.__module__)
        self._digest = hashlib.sha256(content).hexdigest()[:16]
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{self._digest}"


class _KernelCache(caching.FunctionCache):
    _impl_class = _KernelCacheImpl

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # A full disk costs only a recompilation.
            super().save_overload(signature, compiled)


def kernel[Function: Callable[..., Any]](function: Function, **more: Any) -> Function:
    """Compile a serial function that releases the GIL.

    Numba's own threads are unsafe under callers' threads and across a fork, and `fastmath` would
    optimise two-sum away.
    """
    options = {"nogil": True, "error_model": "numpy"} | more
    dispatcher = numba.njit(**options)(function)
    with suppress(RuntimeError, OSError):  # No writable cache directory, or no source file.
        dispatcher._cache = _KernelCache(function)
    return cast(Function, dispatcher)


def reordered[Function: Callable[..., Any]](function: Function) -> Function:
    """A kernel whose sums may be reordered and fused, so that they run on vectors."""
    return kernel(function, fastmath={"reassoc", "contract"})


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))


class _Announcer(event.Listener):
    told = False

    def on_start(self, happening: Any) -> None:
        if not self.told and str(happening.data["dispatcher"].__module__).startswith("betahat."):
            self.told = True
            print("betahat: compiling for this processor; later runs reuse it.", file=sys.stderr)

    def on_end(self, happening: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
