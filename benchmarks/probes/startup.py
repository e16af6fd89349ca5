"""The wait for a first batch, and for numba whenever it is loaded, with its cache cold and warm."""

import importlib.util
import tempfile
import time
from typing import Any

from benchmarks.child import in_fresh_process
from benchmarks.settings import Settings, Skipped
from benchmarks.workloads.text import PaddedText

_EPOCHS = 10


def numba_cache(settings: Settings) -> dict[str, Any]:
    if importlib.util.find_spec("numba") is None:
        raise Skipped("numba is not installed")
    work = PaddedText(settings.scratch, settings.size(200_000), 64)
    work.prepare()
    found = {}
    for form, variables in [("default", {}), ("forced", {"AGNOLOAD_KERNELS": "numba"})]:
        variables["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(dir=settings.scratch)
        for cache in ("cold", "warm"):
            waits = in_fresh_process(f"{__name__}:waits", work, variables=variables)
            found |= {f"{form}_{cache}_{key}": value for key, value in waits.items()}
    return found


def waits(work: PaddedText) -> dict[str, float]:
    table = work.table
    start = time.perf_counter()
    from benchmarks.contenders import ours  # On the clock: a user waits for the import too.

    seconds = []
    for _ in ours.padding(table, work).repeat(_EPOCHS):
        seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
    return {"first_batch_s": seconds[0], "longest_later_wait_s": max(seconds[1:])}
