"""Whether cost grows with the rows, the step resumed at, or the number of hosts."""

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import agnoload as al
from benchmarks.memory import peak_allocated_bytes
from benchmarks.settings import Settings
from benchmarks.workloads.arrays import DenseRows
from benchmarks.workloads.base import WrongOutput

_HOST_BATCH = 64
_HOSTS = 1024


def _lone_host(data: Any) -> al.DataLoader:
    return al.DataLoader(data, _HOST_BATCH, True, seed=0, drop_last=True)


def _first_of_many(data: Any) -> al.DataLoader:
    return al.DataLoader(
        data, _HOST_BATCH * _HOSTS, True, seed=0, drop_last=True, shard=(0, _HOSTS)
    )


def billion(settings: Settings) -> dict[str, Any]:
    """Each row is its own number, so that a resumed batch can be checked."""
    data = range(settings.size(1_000_000_000))
    resumes = []
    for state, wanted in _checkpoints(_first_of_many(data)):
        start = time.perf_counter()
        loader = _first_of_many(data)
        loader.load_state_dict(state)
        batch = next(iter(loader))
        resumes.append(time.perf_counter() - start)
        if not np.array_equal(batch, wanted):
            raise WrongOutput("a resumed loader gave another batch")

    def first_batch() -> float:
        start = time.perf_counter()
        next(iter(_lone_host(data)))
        return time.perf_counter() - start

    return {
        "rows": len(data),
        "first_batch_s": statistics.median(first_batch() for _ in range(5)),
        "slowest_resume_s": max(resumes),
        "steps_resumed_at": len(resumes),
        "plan_mb": peak_allocated_bytes(first_batch) / 1e6,
    }


def _checkpoints(loader: al.DataLoader) -> list[tuple[dict[str, int], np.ndarray]]:
    """States from all through an epoch, with the batch after each.

    One host of many crosses a billion rows in seconds, and warms the kernels on the way.
    """
    steps = len(loader)
    chosen = set(np.linspace(0, steps - 1, 9, dtype=int).tolist())
    batches, saved = iter(loader), []
    for step in range(steps):
        state = loader.state_dict() if step in chosen else None
        batch = next(batches)
        if state is not None:
            saved.append((state, batch))
    return saved


def one_of_many(settings: Settings) -> dict[str, Any]:
    work = DenseRows(settings.scratch, settings.size(10_000_000), _HOST_BATCH)
    steps = settings.size(20_000)
    streams = [iter(build(work.arrays).repeat()) for build in (_lone_host, _first_of_many)]

    def rate(batches: Iterator[Any]) -> float:
        work.check(next(batches))
        start = time.perf_counter()
        rows = sum(len(batch["label"]) for batch in itertools.islice(batches, steps))
        return rows / (time.perf_counter() - start)

    _warm_up, *turns = [[rate(each) for each in streams] for _ in range(1 + settings.repeats(5))]
    lone, sharded = map(statistics.median, zip(*turns, strict=True))
    return {"rows": work.rows, "lone_host_rate": lone, "host_0_rate": sharded}
