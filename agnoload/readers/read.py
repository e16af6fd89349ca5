"""`read`: from paths to a dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

import pyarrow as pa

from agnoload.columns.casting import Locate
from agnoload.columns.shards import conform, shared_schema
from agnoload.datasets.arrow import ArrowDataset
from agnoload.datasets.progress import progress
from agnoload.datasets.stream import StreamDataset
from agnoload.plan.arguments import integer
from agnoload.readers.delimited import read_delimited
from agnoload.readers.files import File
from agnoload.readers.ipc import read_ipc
from agnoload.readers.json_rows import read_json
from agnoload.readers.lines import read_lines
from agnoload.readers.options import Options, checked_format, require_same_columns
from agnoload.readers.parquet import RowGroups, read_footer, read_parquet
from agnoload.readers.paths import Paths, find_files

_Result = TypeVar("_Result")

_LANES = 8
_FILES_AT_ONCE = 8
_READERS: dict[str, Callable[[File, Options], pa.Table]] = {
    "jsonl": partial(read_json, "jsonl"),
    "json": partial(read_json, "json"),
    "text": read_lines,
    "parquet": read_parquet,
    "arrow": read_ipc,
}


class _Arguments(TypedDict, total=False):
    columns: Iterable[str] | None
    format: str | None
    types: Mapping[str, Any] | None
    delimiter: str | None
    decimal: str
    encoding: str
    skip_rows: int
    lanes: int
    filesystem: Any


@overload
def read(
    paths: Paths, *, stream: Literal[False] = False, **arguments: Unpack[_Arguments]
) -> ArrowDataset: ...
@overload
def read(
    paths: Paths, *, stream: Literal[True], **arguments: Unpack[_Arguments]
) -> StreamDataset: ...
@overload
def read(
    paths: Paths, *, stream: bool, **arguments: Unpack[_Arguments]
) -> ArrowDataset | StreamDataset: ...
def read(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    format: str | None = None,
    types: Mapping[str, Any] | None = None,
    delimiter: str | None = None,
    decimal: str = ".",
    encoding: str = "utf-8",
    skip_rows: int = 0,
    stream: bool = False,
    lanes: int = _LANES,
    filesystem: Any = None,
) -> ArrowDataset | StreamDataset:
    """Open CSV, TSV, JSON Lines, JSON, text, Parquet or Arrow IPC files as one dataset.

    Args:
        paths: A file, folder, glob or URL, or a list of them. A list keeps its order; folders
            and globs are sorted by name, `part-2` before `part-10`.
        columns: The columns to read, in this order. Default: all.
        format: `"csv"`, `"tsv"`, `"jsonl"`, `"json"`, `"text"`, `"parquet"` or `"arrow"`.
            Default: by extension.
        types: Types by column, such as `{"zip": "string", "ids": pa.list_(pa.int32())}`.
        delimiter: The separator of a CSV or TSV file. Default: found from its first rows.
        decimal: The decimal mark of a CSV or TSV file, `"."` or `","`.
        encoding: The encoding of a text format.
        skip_rows: Lines to skip at the top of each file of a text format.
        stream: Keep Parquet on disk, and decode row groups as the loader needs them.
        lanes: The number of runs of row groups that a shuffled stream reads side by side.
        filesystem: A `pyarrow.fs` or fsspec filesystem that holds `paths`.

    Returns:
        An `ArrowDataset`, memory-mapped for local IPC files; with `stream=True`, a stream.
    """
    options = Options.checked(columns, types, delimiter, decimal, encoding, skip_rows, stream)
    lanes = integer("lanes", lanes)
    if lanes != _LANES and not stream:
        raise ValueError(f"lanes={lanes} applies to streams. Pass stream=True, or leave it out.")
    format = None if format is None else checked_format(format)
    files, format = find_files(paths, format, filesystem)
    options.require_use_for(format, files[0].name)
    if stream:
        return StreamDataset(RowGroups.of(_each(read_footer, files, options), options), lanes)
    if format in ("csv", "tsv"):
        return ArrowDataset(read_delimited(files, format, options))
    return ArrowDataset(_concatenate(files, _each(_READERS[format], files, options), options))


def _each(
    reader: Callable[[File, Options], _Result], files: Sequence[File], options: Options
) -> list[_Result]:
    results = []
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool, progress("read", len(files), "files") as step:
        for result in pool.map(lambda file: reader(file, options), files):
            results.append(result)
            step(1)
    return results


def _concatenate(files: Sequence[File], tables: Sequence[pa.Table], options: Options) -> pa.Table:
    named = list(zip((file.name for file in files), tables, strict=True))
    schemas = [(name, table.schema) for name, table in named]
    require_same_columns(schemas)
    schema = shared_schema(schemas, options.types)
    return pa.concat_tables(conform(table, schema, _within(name)) for name, table in named)


def _within(file: str) -> Locate:
    return lambda row: f"row {row} of {file}"
