"""SPDL: one task a batch, running the hand-written collate on its threads."""

import itertools
import threading
from collections.abc import Iterator

from spdl.pipeline import PipelineBuilder

from benchmarks.contenders import Epochs
from benchmarks.workloads.base import Batch, Workload


def pipeline(work: Workload, threads: int = 1) -> Epochs:
    def epoch(number: int) -> Iterator[Batch]:
        left = threading.Event()
        built = (
            PipelineBuilder()
            .add_source(
                itertools.takewhile(lambda _: not left.is_set(), work.index_batches(number))
            )
            .pipe(work.gather, concurrency=threads)
            .add_sink(8)
            .build(num_threads=threads, use_thread_output_queue=True)
        )
        with built.auto_stop():
            try:
                yield from built
            except GeneratorExit:
                left.set()
                list(built)  # Stopping with batches still queued would take three seconds.

    return epoch
