"""What all workloads share. A row's label is its number, so any batch can be checked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Batch = dict[str, np.ndarray]


class WrongOutput(Exception):
    """A contender's batches differ from the reference."""


@dataclass(frozen=True)
class Workload:
    folder: Path
    rows: int
    batch_size: int
    backend: str = "numpy"

    def prepare(self) -> None:
        """Writes the files that contenders read, if there are any."""

    def gather(self, rows: np.ndarray) -> Batch:
        """The batch of these rows, made as a careful person would by hand."""
        raise NotImplementedError

    def expected(self, rows: np.ndarray) -> Batch:
        """The batch of these rows, which every contender has to match."""
        return self.gather(rows)

    def row_numbers(self, batch: Batch) -> np.ndarray:
        return batch["label"]

    def check(self, batch: Batch) -> None:
        if len(batch["label"]) > self.batch_size:
            raise WrongOutput(f"a batch of {len(batch['label'])} rows, over {self.batch_size}")
        require_equal(batch, self.expected(batch["label"]))

    def index_batches(self, epoch: int) -> Iterable[np.ndarray]:
        return self.cut(np.random.default_rng(epoch).permutation(self.rows))

    def cut(self, order: np.ndarray) -> Iterable[np.ndarray]:
        size = self.batch_size
        return (order[start : start + size] for start in range(0, len(order), size))

    def write_once(self, path: Path, write: Callable[[Path], Any]) -> None:
        """Races share their files, and a half-written one must not pass for whole."""
        if not path.exists():
            draft = path.with_name(f"draft-{path.name}")
            write(draft)
            draft.rename(path)


def require_equal(batch: Batch, expected: Batch) -> None:
    if batch.keys() != expected.keys():
        raise WrongOutput(f"keys {sorted(batch)}, not {sorted(expected)}")
    for key, wanted in expected.items():
        found = batch[key]
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            raise WrongOutput(
                f"{key} is {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}"
            )
        if not np.array_equal(found, wanted):
            raise WrongOutput(f"{key} has other values")


def require_shuffled(rows: np.ndarray, total: int | None) -> None:
    """`total` is None for a part of an epoch."""
    if np.bincount(rows).max() > 1:
        raise WrongOutput("a row came twice")
    if total is not None and len(rows) != total:
        raise WrongOutput(f"{len(rows)} rows came, of {total}")
    if np.mean(np.diff(rows) == 1) > 0.25:
        raise WrongOutput("rows are not shuffled")
