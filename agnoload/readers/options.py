"""The arguments of `read`, checked, and the columns that they pick from each file."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from agnoload.columns.casting import as_type
from agnoload.columns.editing import checked_names
from agnoload.plan.arguments import flag, integer
from agnoload.readers.files import FORMATS

# pandas stores an unnamed index as a column.
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_DELIMITED = ("csv", "tsv")
_TEXTUAL = (*_DELIMITED, "jsonl", "json", "text")


@dataclass(frozen=True)
class Options:
    columns: list[str] | None
    types: dict[str, pa.DataType]
    delimiter: str | None
    decimal: str
    encoding: str
    skip_rows: int
    stream: bool

    @classmethod
    def checked(
        cls,
        columns: Iterable[str] | None,
        types: Mapping[str, Any] | None,
        delimiter: str | None,
        decimal: str,
        encoding: str,
        skip_rows: int,
        stream: bool,
    ) -> Options:
        if decimal not in (".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
        return cls(
            None if columns is None else checked_names(columns, "columns"),
            _checked_types({} if types is None else types),
            None if delimiter is None else _checked_delimiter(delimiter),
            decimal,
            _checked_encoding(encoding),
            integer("skip_rows", skip_rows, 0),
            flag("stream", stream),
        )

    @property
    def named(self) -> list[str]:
        """Every column that the caller has named."""
        return [*(self.columns or ()), *self.types]

    def require_use_for(self, format: str, file: str) -> None:
        for argument, is_given, formats in [
            ("delimiter", self.delimiter is not None, _DELIMITED),
            ("decimal", self.decimal != ".", _DELIMITED),
            ("encoding", self.encoding != "utf-8", _TEXTUAL),
            ("skip_rows", self.skip_rows > 0, _TEXTUAL),
        ]:
            if is_given and format not in formats:
                raise ValueError(
                    f"{argument}={getattr(self, argument)!r} applies to {', '.join(formats)}, but "
                    f"{file} is read as {format}. Leave it out, or pass format=."
                )
        if self.stream and format != "parquet":
            remedy = "It is memory-mapped as it is." if format == "arrow" else "Save it as Parquet."
            raise ValueError(f"stream=True applies to Parquet, but {file} is {format}. {remedy}")

    def pick(self, file: str, available: Sequence[str]) -> list[str]:
        """The columns to read from `file`, which has those that are `available`."""
        counts = Counter(available)
        for name in self.named:
            if name not in counts:
                raise KeyError(f"{file} has no column {name!r}. It has {list(available)}.")
        names = self.columns or [name for name in available if not _PANDAS_INDEX.fullmatch(name)]
        if not names:
            raise ValueError(f"{file} has no columns. Check the file, or leave it out.")
        for name in names:
            if counts[name] > 1:
                raise ValueError(
                    f"{file} has {counts[name]} columns named {name!r}. "
                    "Rename one, or leave them out with columns=."
                )
        for name in self.types.keys() - set(names):
            raise ValueError(f"types names {name!r}, which columns= leaves out. Add or remove it.")
        return names


def require_same_columns(schemas: Sequence[tuple[str, pa.Schema]]) -> None:
    first, expected = schemas[0][0], set(schemas[0][1].names)
    for file, schema in schemas[1:]:
        if set(schema.names) != expected:
            shared = [name for name in schema.names if name in expected]
            remedy = f"Pass columns={shared} to read those in both" if shared else "Read them apart"
            raise ValueError(
                f"{file} has the columns {schema.names}, but {first} has {schemas[0][1].names}. "
                f"{remedy}."
            )


def checked_format(format: str) -> str:
    known = FORMATS.get(format.lower().lstrip(".")) if isinstance(format, str) else None
    if known is None:
        raise ValueError(f"format must be one of {sorted(set(FORMATS.values()))}, not {format!r}.")
    return known


def _checked_types(types: Mapping[str, Any]) -> dict[str, pa.DataType]:
    if isinstance(types, pa.Schema):
        return {field.name: field.type for field in types}
    if not isinstance(types, Mapping):
        raise TypeError(f"types must be a dict such as {{'zip': 'string'}}, not {types!r}.")
    return {name: as_type(spec, f"types[{name!r}]") for name, spec in types.items()}


def _checked_delimiter(delimiter: str) -> str:
    is_one = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii()
    if not is_one or delimiter in '"\r\n\0':
        raise ValueError(f"delimiter must be one ASCII character, such as ';', not {delimiter!r}.")
    return delimiter


def _checked_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise ValueError(
            f"encoding is {encoding!r}, which is not a text encoding. "
            "Give one such as 'utf-8', 'cp1252' or 'utf-16'."
        ) from None
