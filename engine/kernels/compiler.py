"""Numba compilation with a disk cache that is safe for generated code. All use of Numba's internals is here.

Numba's own cache misses edits to other files, confuses closures of one name, races between processes and raises in a
read-only folder. This one gives each variant a file of its own, named by a digest of all that shapes its code.
"""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.caching import IndexDataCacheFile, NullCache
from numba.core.ccallback import CFunc
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler import CompileResult

from ..progress import advance

COMPILING = "Compiling kernels, once for this machine"
_LOADED: list[CFunc] = []  # Machine code lives only as long as its owner.


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:20]


@cache
def _sources(folder: Path) -> str:
    return _digest([path.read_bytes() for path in sorted(folder.glob("*.py"))])


class _DiskCache(NullCache):
    def __init__(self, name: str) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        self.name, self.folder = name, Path(os.environ.get("ZNN_CACHE") or home / "znn")

    def _file(self, signature: Any, codegen: Any) -> IndexDataCacheFile:
        name = _digest(self.name, str(signature), codegen.magic_tuple(), numba.__version__, sys.version)
        return IndexDataCacheFile(str(self.folder), name, None)

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        try:
            payload = self._file(signature, context.codegen()).load(0)
        except Exception:  # A file that cannot be read is compiled again.
            payload = None
        if payload is None:
            advance(COMPILING, 0, None)
            return None
        return CompileResult._rebuild(context, *payload)

    def save_overload(self, signature: Any, result: CompileResult) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file(signature, result.codegen).save(0, result._reduce())


class _RuntimeDiskCache(_DiskCache):
    """For code that may allocate arrays, and so needs Numba's run-time support loaded first."""

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        context.refresh()
        return super().load_overload(signature, context)


def target_features() -> list[str]:
    """Those of the CPU that Numba compiles for, which its settings can make fewer than this one's."""
    features = numba.config.CPU_FEATURES
    return (get_host_cpu_features() if features is None else features).split(",")


def compiled_for_now() -> None:
    advance(COMPILING, 1, 1)


def source_digest(function: Callable[..., Any]) -> str:
    """Text that changes with any source file beside a function's own."""
    return _digest(_sources(Path(inspect.getfile(function)).parent), function.__module__, function.__name__)


def _rename(function: Any, variant: object) -> str:
    """Give a variant a symbol of its own. Every routine is made with the code in this folder."""
    function.__qualname__ = f"{function.__name__}_{_digest(source_digest(function), source_digest(jit), variant)}"
    return function.__qualname__


def jit(function: Callable[..., Any]) -> Any:
    """Compile a module-level function on first use: `njit` without the GIL, cached on disk."""
    name = _rename(function, None)
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})(function)
    compiled._cache = _RuntimeDiskCache(name)
    return compiled


def helper(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls. It is compiled, and cached, as part of its callers."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)(function)


def routine(function: Callable[[int], None], variant: object = None) -> int:
    """Compile a function that takes the address of its 64-bit arguments, and return the address of its code."""
    name = _rename(function, variant)
    options = {"error_model": "numpy", "_nrt": False}
    compiled = CFunc(function, ((types.int64,), types.void), {}, options)
    compiled._cache = _DiskCache(name)
    compiled.compile()
    _LOADED.append(compiled)
    return compiled.address
