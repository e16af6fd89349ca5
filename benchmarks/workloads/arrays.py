"""Columns of fixed shape, in memory."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from benchmarks.workloads.base import Batch, Workload


class Rows:
    """Columns as a sequence of rows, for loaders that fetch one at a time."""

    def __init__(self, arrays: Batch) -> None:
        self._arrays = arrays

    def __len__(self) -> int:
        return len(self._arrays["label"])

    def __getitem__(self, row: int) -> Batch:
        return {key: array[row] for key, array in self._arrays.items()}


class Arrays(Workload):
    def features(self, rng: np.random.Generator) -> Batch:
        raise NotImplementedError

    @cached_property
    def arrays(self) -> Batch:
        labels = np.arange(self.rows, dtype=np.int32)
        return self.features(np.random.default_rng(0)) | {"label": labels}

    @cached_property
    def samples(self) -> Rows:
        return Rows(self.arrays)

    @cached_property
    def table(self) -> pa.Table:
        return pa.table({key: _to_arrow(array) for key, array in self.arrays.items()})

    def collate(self, samples: Sequence[Batch]) -> Batch:
        return {key: np.array([sample[key] for sample in samples]) for key in samples[0]}

    def gather(self, rows: np.ndarray) -> Batch:
        return {key: array[rows] for key, array in self.arrays.items()}

    def from_arrow(self, table: pa.Table) -> Batch:
        return {key: _from_arrow(table[key], like) for key, like in self.arrays.items()}


class DenseRows(Arrays):
    def features(self, rng: np.random.Generator) -> Batch:
        return {"features": rng.random((self.rows, 32), np.float32)}


class ScalarColumns(Arrays):
    def features(self, rng: np.random.Generator) -> Batch:
        return {f"x{number}": rng.random(self.rows, np.float32) for number in range(100)}


class SmallImages(Arrays):
    def features(self, rng: np.random.Generator) -> Batch:
        return {"image": rng.integers(0, 256, (self.rows, 32, 32, 3), np.uint8)}


def _to_arrow(array: np.ndarray) -> pa.Array:
    if array.ndim == 1:
        return pa.array(array)
    return pa.FixedSizeListArray.from_arrays(array.ravel(), array[0].size)


def _from_arrow(column: pa.ChunkedArray, like: np.ndarray) -> np.ndarray:
    if like.ndim == 1:
        return column.to_numpy()
    return column.combine_chunks().flatten().to_numpy().reshape(-1, *like.shape[1:])
