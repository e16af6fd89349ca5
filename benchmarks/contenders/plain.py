"""No library: a loop by hand, and the limits that no loader is expected to pass."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders import Epochs
from benchmarks.workloads.base import Batch, Workload
from benchmarks.workloads.text import StreamedText

_COPY_SOURCE_BYTES = 128_000_000  # About the size of the data, and well past the caches.


def by_hand(work: Workload) -> Epochs:
    return lambda epoch: map(work.gather, work.index_batches(epoch))


def copy(work: Workload) -> Epochs:
    """Copies finished batches in order: the same bytes out, with nothing to shuffle or pad."""
    row_bytes = sum(array.nbytes for array in work.expected(np.arange(1)).values())
    source = work.expected(np.arange(min(work.rows, _COPY_SOURCE_BYTES // row_bytes)))
    size = work.batch_size
    whole_batches = max(len(source["label"]) // size, 1)

    def epoch(_: int) -> Iterator[Batch]:
        for step in range(-(-work.rows // size)):
            start = step % whole_batches * size
            yield {key: array[start : start + size].copy() for key, array in source.items()}

    return epoch


def decode(work: StreamedText) -> Epochs:
    """Decodes each row group and does nothing with it."""

    def epoch(_: int) -> Iterator[pa.Table]:
        for path in work.files:
            with pq.ParquetFile(path) as file:
                yield from map(file.read_row_group, range(file.num_row_groups))

    return epoch
