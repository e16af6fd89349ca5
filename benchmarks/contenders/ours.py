"""agnoload, as its README uses it."""

from typing import Any

import agnoload as al
from benchmarks.contenders import Epochs
from benchmarks.workloads import text
from benchmarks.workloads.arrays import Arrays
from benchmarks.workloads.base import Workload


def shuffled(data: Any, work: Workload, **options: Any) -> al.DataLoader:
    options = {"seed": 0, "backend": work.backend} | options
    return al.DataLoader(data, work.batch_size, shuffle=True, **options)


def padding(data: Any, work: Workload, **options: Any) -> al.DataLoader:
    return shuffled(data, work, collate_fn=al.PadCollator(length=text.WIDTH), **options)


def _epochs(loader: al.DataLoader) -> Epochs:
    return lambda _: loader  # It moves to the next epoch by itself.


def arrays(work: Arrays, **options: Any) -> Epochs:
    return _epochs(shuffled(work.arrays, work, **options))


def padded(work: text.PaddedText, **options: Any) -> Epochs:
    return _epochs(padding(work.table, work, **options))


def bucketed(work: text.BucketedText) -> Epochs:
    return _epochs(
        shuffled(work.table, work, buckets=al.Buckets("ids", boundaries=text.BOUNDARIES))
    )


def packed(work: text.PackedText) -> Epochs:
    """Packs anew for each epoch, so that planning is timed."""
    data = al.ArrowDataset(work.table)
    return lambda epoch: shuffled(al.pack(data, ["ids"], text.PACKED_WIDTH, seed=epoch), work)


def from_files(work: text.MappedText | text.StreamedText, stream: bool) -> Epochs:
    return _epochs(padding(al.read(work.path, stream=stream), work))


def samples(work: Any, **options: Any) -> Epochs:
    loader = shuffled(work.samples, work, persistent_workers=bool(options), **options)
    return lambda _: ({"features": features, "label": labels} for features, labels in loader)
