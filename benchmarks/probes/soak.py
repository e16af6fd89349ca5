"""Whether a long run with workers leaks memory, threads or file descriptors."""

import importlib.util
import itertools
import os
from typing import Any

import numpy as np

import agnoload as al
from benchmarks.memory import process_tree, tree_megabytes
from benchmarks.settings import CORES, Settings
from benchmarks.workloads.arrays import DenseRows
from benchmarks.workloads.samples import Floats

_BATCH = 2
_EPOCHS = 100
_SETTLING_EPOCHS = 20


def _held() -> tuple[float, int, int]:
    tree = process_tree(os.getpid())
    threads = sum(process.num_threads() for process in tree)
    return tree_megabytes(os.getpid()), threads, sum(process.num_fds() for process in tree)


def _soak(data: Any, **options: Any) -> dict[str, Any]:
    # Left to itself, agnoload would load numba part of the way in, which would pass for a leak.
    os.environ["AGNOLOAD_KERNELS"] = "numba" if importlib.util.find_spec("numba") else "numpy"
    readings, batches = [], 0
    with al.DataLoader(data, _BATCH, True, num_workers=CORES, seed=0, **options) as loader:
        for _ in range(_EPOCHS):
            epoch = iter(loader)
            batches += sum(1 for _ in itertools.islice(epoch, len(loader) // 2))
            readings.append(_held())  # Mid-epoch, when the workers are alive.
            batches += sum(1 for _ in epoch)
    # Medians, because a reading may catch a thread or a buffer on its way out.
    early = np.median(readings[_SETTLING_EPOCHS - 9 : _SETTLING_EPOCHS], axis=0)
    megabytes, threads, descriptors = np.median(readings[-9:], axis=0) - early
    return {
        "batches": batches,
        "early_mb": float(early[0]),
        "growth_mb": float(megabytes),
        "more_threads": int(threads),
        "more_descriptors": int(descriptors),
    }


def _rows(batches: int) -> int:
    return batches // _EPOCHS * _BATCH


def threads(settings: Settings) -> dict[str, Any]:
    """The workers start afresh for each epoch."""
    work = DenseRows(settings.scratch, _rows(settings.size(1_000_000)), _BATCH)
    return _soak(work.arrays, worker_type="thread")


def processes(settings: Settings) -> dict[str, Any]:
    """Fewer batches than on threads, since a million round trips would take minutes."""
    data = Floats(_rows(settings.size(100_000)))
    return _soak(data, worker_type="process", persistent_workers=True)
