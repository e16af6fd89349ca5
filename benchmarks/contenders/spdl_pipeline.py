"""SPDL: one task a batch, running the hand-written collate on its threads."""

from collections.abc import Iterator

from spdl.pipeline import PipelineBuilder

from benchmarks.contenders import Epochs
from benchmarks.workloads.base import Batch, Workload


def pipeline(work: Workload, threads: int = 1) -> Epochs:
    def epoch(number: int) -> Iterator[Batch]:
        built = (
            PipelineBuilder()
            .add_source(work.index_batches(number))
            .pipe(work.gather, concurrency=threads)
            .add_sink(8)
            .build(num_threads=threads, use_thread_output_queue=True)
        )
        with built.auto_stop():
            yield from built

    return epoch
