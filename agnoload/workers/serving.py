"""The loop that every worker runs."""

from collections.abc import Callable, Iterable
from typing import Any

from agnoload.kernels.hashing import derive_key
from agnoload.workers.failures import Failure
from agnoload.workers.info import WorkerInfo
from agnoload.workers.pool import Death, Job


def info_for(job: Job, worker: int, count: int) -> WorkerInfo:
    # 31 bits, so that it can be handed to `numpy.random.seed` as it is.
    return WorkerInfo(worker, count, derive_key(job.seed) % 2**30 + worker, job.dataset)


def serve(job: Job, worker: int, tasks: Iterable[Any], reply: Callable[[Any], None]) -> None:
    try:
        if job.init is not None:
            job.init(worker)
    except BaseException as error:
        error.add_note("While running worker_init_fn.")
        reply(Death.of(error, worker))
        return
    for task in tasks:
        try:
            reply(job.handle(task))
        except BaseException as error:  # `sys.exit()` too must not leave the consumer waiting.
            reply(Failure.of(error, worker))
