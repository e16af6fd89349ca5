"""Hugging Face `datasets`, asked for Arrow batches, which spares it making an object per row."""

from typing import Any

import datasets

from benchmarks.contenders import Epochs
from benchmarks.workloads.text import MappedText, StreamedText


def _epochs(dataset: Any, work: Any, **shuffling: Any) -> Epochs:
    dataset = dataset.with_format("arrow")
    return lambda epoch: map(
        work.from_arrow, dataset.shuffle(seed=epoch, **shuffling).iter(work.batch_size)
    )


def in_memory(work: Any) -> Epochs:
    # Without a fingerprint it would hash the whole table first.
    return _epochs(datasets.Dataset(work.table, fingerprint="benchmark"), work)


def mapped(work: MappedText) -> Epochs:
    return _epochs(datasets.Dataset.from_file(str(work.path)), work, keep_in_memory=True)


def streamed(work: StreamedText) -> Epochs:
    # Or it would sleep for five seconds after each epoch, to let Arrow's threads end.
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    cache = str(work.folder / "huggingface")
    dataset = datasets.IterableDataset.from_parquet(work.files, cache_dir=cache)
    return _epochs(dataset, work, buffer_size=work.group_rows)
