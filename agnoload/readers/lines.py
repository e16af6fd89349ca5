"""Plain text: one row a line."""

from __future__ import annotations

from itertools import islice

import pyarrow as pa

from agnoload.columns.relayout import compact
from agnoload.readers.files import File
from agnoload.readers.options import Options

_BLOCK_CHARACTERS = 1 << 22


def read_lines(file: File, options: Options) -> pa.Table:
    """Blank lines are rows too: a line's number is often all that ties it to another file."""
    names = options.pick(file.name, ["text"])
    chunks = []
    with file.open_text(options.encoding) as text:
        for _ in islice(text, options.skip_rows):
            pass
        while lines := text.readlines(_BLOCK_CHARACTERS):
            chunks.append(pa.array([line.removesuffix("\n") for line in lines], pa.string()))
    return pa.Table.from_arrays([compact(pa.chunked_array(chunks, pa.string()))], names)
