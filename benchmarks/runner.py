"""One contender on one workload, inside its own process."""

import contextlib
import itertools
import math
import pkgutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.workloads.base import Batch, Workload, WrongOutput, require_shuffled

OURS = "agnoload"
LIMIT = "limit"


def library_of(contender: str) -> str:
    return contender.partition("/")[0]


@dataclass(frozen=True)
class Contender:
    name: str  # "library" or "library/set-up"
    function: str  # "module:function", under `benchmarks.contenders`
    reads: str  # The attribute of the workload that is loaded before the clock starts.
    options: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def library(self) -> str:
        return library_of(self.name)


class Runner:
    def __init__(self, work: Workload, contender: Contender, cap_seconds: float) -> None:
        self._work, self._contender = work, contender
        self._build = pkgutil.resolve_name(f"benchmarks.contenders.{contender.function}")
        self._cap = math.inf if contender.library in (OURS, LIMIT) else cap_seconds
        self._numbers = itertools.count()
        self._array_type: type = np.ndarray
        self._rows_per_batch = float(work.batch_size)
        getattr(work, contender.reads)
        if work.backend == "jax":
            import jax

            jax.device_put(0).block_until_ready()  # Starting JAX is no loader's cost.
            self._array_type = jax.Array

    def first_batch(self) -> float:
        """Seconds from having the data to having a batch, building the loader included."""
        start = time.perf_counter()
        self._epochs = self._build(self._work, **self._contender.options)
        with self._epoch() as batches:
            next(batches)
            return time.perf_counter() - start

    def verify(self) -> bool:
        """Runs an epoch against the reference. False for a limit, which makes no real batches."""
        if self._contender.library == LIMIT:
            self.turn(0)
            return False
        seen, whole, deadline = [], True, math.inf
        with self._epoch() as batches:
            for step, delivered in enumerate(batches):
                batch = self._as_numpy(delivered)
                seen.append(np.array(self._work.row_numbers(batch)))
                if step < 4 or step % 64 == 0:
                    self._work.check(batch)
                deadline = min(deadline, time.perf_counter() + self._cap)
                if time.perf_counter() > deadline:
                    whole = False
                    break
        self._work.check(batch)
        rows = np.concatenate(seen)
        require_shuffled(rows, self._work.rows if whole else None)
        self._rows_per_batch = len(rows) / len(seen)
        return True

    def turn(self, least_seconds: float) -> tuple[float, bool]:
        """Rows a second over one or more epochs, and whether the time cap cut one short."""
        epochs, seconds, capped = 0, 0.0, False
        while not epochs or seconds < least_seconds:
            took, capped = self._time_epoch()
            epochs, seconds = epochs + 1, seconds + took
        return epochs * self._work.rows / seconds, capped

    def _time_epoch(self) -> tuple[float, bool]:
        clock = time.perf_counter
        start = clock()
        with self._epoch() as batches:
            next(batches)
            first = clock()
            deadline = first + self._cap
            for count, _ in enumerate(batches, 1):
                if clock() > deadline:
                    # Shuffling is paid once an epoch, so only what follows it is scaled up.
                    remaining = self._work.rows / self._rows_per_batch - 1
                    return first - start + (clock() - first) * remaining / count, True
            return clock() - start, False

    @contextlib.contextmanager
    def _epoch(self) -> Iterator[Iterator[Any]]:
        batches = iter(self._epochs(next(self._numbers)))
        try:
            if self._work.backend == "jax":
                yield _ready_on_device(batches, put=self._contender.library != OURS)
            else:
                yield batches
        finally:
            if hasattr(batches, "close"):
                batches.close()  # Or its read-ahead would run on into another's turn.

    def _as_numpy(self, batch: dict[str, Any]) -> Batch:
        for key, leaf in batch.items():
            if not isinstance(leaf, self._array_type):
                raise WrongOutput(f"{key} is a {type(leaf).__name__}")
        return {key: np.asarray(leaf) for key, leaf in batch.items()}


def _ready_on_device(batches: Iterable[Any], put: bool) -> Iterator[Any]:
    import jax

    for batch in map(jax.device_put, batches) if put else batches:
        for leaf in batch.values():
            leaf.block_until_ready()
        yield batch
