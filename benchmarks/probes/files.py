"""Files that are large: memory while streaming, bytes read by a host, a column over 2 GB."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

import agnoload as al
from benchmarks.child import in_fresh_process
from benchmarks.contenders import ours
from benchmarks.memory import peak_resident_bytes
from benchmarks.settings import Settings
from benchmarks.workloads import text
from benchmarks.workloads.base import WrongOutput, require_shuffled

_HOSTS = 4
_ROW_GROUPS = 64


def stream_memory(settings: Settings) -> dict[str, Any]:
    """Both sizes deliver equally many batches, so that only the size of the data differs."""
    found = {}
    for scale in (1, 10):
        rows, group_rows = scale * settings.size(200_000), settings.size(20_000)
        work = text.StreamedText(settings.scratch, rows, 64, group_rows=group_rows)
        work.prepare()
        peak = in_fresh_process(f"{__name__}:stream", work, 10 // scale)
        found[f"files_{scale}x_mb"] = sum(map(os.path.getsize, work.files)) / 1e6
        found[f"peak_{scale}x_mb"] = peak / 1e6
    return found


def stream(work: text.StreamedText, epochs: int) -> int:
    loader = ours.padding(al.read(work.path, stream=True), work)
    rows = sum(len(batch["label"]) for batch in loader.repeat(epochs))
    if rows != epochs * work.rows:
        raise WrongOutput(f"{rows} rows came, of {epochs * work.rows}")
    return peak_resident_bytes()


class _MeteredFile(io.FileIO):
    def __init__(self, path: str, reads: list[int]) -> None:
        super().__init__(path)
        self._reads = reads

    def read(self, size: int = -1) -> bytes:
        data = super().read(size)
        self._reads.append(len(data))
        return data


class _Meter(pyarrow.fs.FSSpecHandler):
    """The local file system, noting the size of every read."""

    def __init__(self) -> None:
        from fsspec.implementations.local import LocalFileSystem

        super().__init__(LocalFileSystem())
        self.reads: list[int] = []

    def open_input_file(self, path: str) -> pa.PythonFile:
        return pa.PythonFile(_MeteredFile(path, self.reads), mode="r")

    open_input_stream = open_input_file


def bytes_a_host(settings: Settings) -> dict[str, Any]:
    """A host cannot decode what it has not read, so reads bound decoding from outside."""
    group_rows = settings.size(5000)
    work = text.PaddedText(settings.scratch, _ROW_GROUPS * group_rows, 64)
    path = settings.scratch / "one-file.parquet"
    pq.write_table(pa.concat_tables(work.pieces(group_rows)), path, row_group_size=group_rows)
    shares, rows = [], []
    for host in range(_HOSTS):
        meter = _Meter()
        data = al.read(str(path), stream=True, filesystem=pyarrow.fs.PyFileSystem(meter))
        rows += [batch["label"] for batch in ours.padding(data, work, shard=(host, _HOSTS))]
        shares.append(sum(meter.reads) / path.stat().st_size)
    require_shuffled(np.concatenate(rows), work.rows)
    if sum(shares) < 1:
        raise WrongOutput("the file was read past the meter")
    return {"least_share": min(shares), "most_share": max(shares)}


def large_column(settings: Settings) -> dict[str, Any]:
    work = text.PaddedText(settings.scratch, settings.size(4_500_000), 512)
    path = settings.scratch / "large.arrow"
    text.write_ipc(path, work.pieces(1000))
    try:
        wrong = _wrong_rows(path, work)
    finally:
        path.unlink()
    return {"column_gb": int(work.lengths.sum()) * 4 / 1e9, "rows": work.rows, "wrong_rows": wrong}


def _wrong_rows(path: Path, work: text.PaddedText) -> int:
    """Checks every row's first token and length, and every token of one batch in eight."""
    wrong, seen = 0, []
    for step, batch in enumerate(ours.padding(al.read(path), work)):
        rows = batch["label"]
        right = batch["ids"][:, 0] == rows
        right &= batch["ids_mask"].sum(axis=1, dtype=np.int16) == work.lengths[rows]
        if step % 8 == 0:
            right &= (batch["ids"] == work.expected(rows)["ids"]).all(axis=1)
        wrong += int(np.count_nonzero(~right))
        seen.append(rows)
    require_shuffled(np.concatenate(seen), work.rows)
    return wrong
