"""Keeps NumPy's matrix products on one thread.

OpenBLAS starts a thread for each core, and they spin between calls. Over many small products that multiplies the CPU
time and gains little, and the rounding of a sum depends on their number.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

# As NumPy's wheels name the functions, with 64-bit and with 32-bit indices, and as other builds do.
_SPELLINGS = ("scipy_openblas_{}_num_threads64_", "scipy_openblas_{}_num_threads", "openblas_{}_num_threads")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Does nothing where NumPy has another BLAS."""
    library, spelling = _openblas() or (None, "")
    if library is None:
        yield
        return
    before = library[spelling.format("get")]()
    library[spelling.format("set")](1)
    try:
        yield
    finally:
        library[spelling.format("set")](before)


@cache
def _openblas() -> tuple[ctypes.CDLL, str] | None:
    # A symbol is found through the module that links the library, except on Windows.
    package = Path(np.__file__).parent
    for file in (*package.parent.glob("numpy.libs/*openblas*"), *package.glob("_core/_multiarray_umath.*")):
        with suppress(OSError):
            library = ctypes.CDLL(str(file))
            for spelling in _SPELLINGS:
                if hasattr(library, spelling.format("set")):
                    return library, spelling
    return None
