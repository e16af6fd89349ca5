"""Chooses between the numpy and numba forms. They agree bit for bit, so it may switch any time."""

import functools
import importlib
import os
from typing import Any

from agnoload.kernels import numpy_form

# Loading numba takes about half a second, which a job that has copied this much will repay.
_BYTES_BEFORE_NUMBA = 128 << 20

_bytes_done = 0


def form(work_bytes: int) -> Any:
    """The module of kernels to use for a call that moves about `work_bytes`."""
    global _bytes_done
    _bytes_done += work_bytes
    forced = os.environ.get("AGNOLOAD_KERNELS")
    if not forced:
        large = _bytes_done >= _BYTES_BEFORE_NUMBA
        return _numba_form() if large and _has_numba() else numpy_form
    if forced == "numpy":
        return numpy_form
    if forced != "numba":
        raise ValueError(f"AGNOLOAD_KERNELS is {forced!r}; set it to 'numpy' or 'numba'.")
    if not _has_numba():
        raise ValueError("AGNOLOAD_KERNELS=numba needs numba: pip install numba.")
    return _numba_form()


@functools.cache
def _has_numba() -> bool:
    try:
        importlib.import_module("numba")
    except ImportError:  # Also what numba raises beside a numpy that it does not support.
        return False
    return True


@functools.cache
def _numba_form() -> Any:
    return importlib.import_module("agnoload.kernels.numba_form")
