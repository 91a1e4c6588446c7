"""Keeps NumPy's matrix products on one thread."""

from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_limits


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS starts a thread for each core, and they spin between calls.

    Over many small products that multiplies the CPU time and gains little. Their number also changes a sum's rounding.
    """
    with threadpool_limits(1, "blas"):
        yield
