"""Grain: with its default read threads, and with them off."""

from collections.abc import Iterable
from typing import Any

import grain
import numpy as np

from benchmarks.contenders import Epochs
from benchmarks.workloads.base import Batch, Workload
from benchmarks.workloads.text import PACKED_WIDTH, PackedText

_THREADS_OFF = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def defaults(work: Any) -> Epochs:
    source = grain.MapDataset.source(work.samples)
    return lambda epoch: (
        source.shuffle(epoch).batch(work.batch_size, batch_fn=work.collate).to_iter_dataset()
    )


def threads_off(work: Workload) -> Epochs:
    """Grain batches row numbers only, and the hand-written collate fetches the rows."""
    rows = grain.MapDataset.range(work.rows)
    return lambda epoch: (
        rows.shuffle(epoch)
        .batch(work.batch_size, batch_fn=np.array)
        .map(work.gather)
        .to_iter_dataset(_THREADS_OFF)
    )


def first_fit(work: PackedText) -> Epochs:
    return packing([ids for ids, _ in work.samples], PACKED_WIDTH, work.batch_size)


def packing(documents: Iterable[np.ndarray], width: int, batch_size: int) -> Epochs:
    source = grain.MapDataset.source([{"ids": ids} for ids in documents])

    def epoch(number: int) -> Iterable[Batch]:
        packed = grain.experimental.FirstFitPackIterDataset(
            source.shuffle(number).to_iter_dataset(_THREADS_OFF),
            length_struct={"ids": width},
            num_packing_bins=64,
            seed=number,
        )
        return packed.batch(batch_size).map(_rename)

    return epoch


def _rename(batch: Batch) -> Batch:
    segments = batch["ids_segment_ids"]
    return {
        "ids": batch["ids"],
        "ids_mask": segments > 0,
        "segment_ids": segments,
        "positions": batch["ids_positions"],
    }
