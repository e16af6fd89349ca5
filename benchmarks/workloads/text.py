"""Token ids of lognormal length: padded, bucketed, packed, and read from files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.workloads.base import Batch, Workload, WrongOutput, require_equal

WIDTH = 512
BOUNDARIES = (64, 128, 256, WIDTH)
PACKED_WIDTH = 2048
_VOCABULARY = 32_000
_SCHEMA = pa.schema({"ids": pa.list_(pa.int32()), "label": pa.int32()})
_MASKS = np.arange(WIDTH) < np.arange(WIDTH + 1)[:, None]

Sample = tuple[np.ndarray, int]


def text_lengths(rows: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(4.6, 0.7, rows).clip(1, WIDTH).astype(np.int32)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def tokens(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The tokens of these rows, end to end: each row's number, then a hash of row and position.

    Being a pure function, it checks a batch without the data in memory.
    """
    starts = offsets_of(lengths)[:-1]
    bits = np.repeat((rows.astype(np.int64) * WIDTH - starts).astype(np.uint32), lengths)
    bits += np.arange(len(bits), dtype=np.uint32)
    for _ in range(2):
        bits *= np.uint32(0x9E3779B1)
        bits ^= bits >> 15
    values = (bits % _VOCABULARY).view(np.int32)
    values[starts] = rows
    return values


def padded(values: np.ndarray, lengths: np.ndarray, labels: np.ndarray, width: int) -> Batch:
    mask = _MASKS[lengths, :width]
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = values
    return {"ids": ids, "ids_mask": mask, "label": labels.astype(np.int32)}


def as_table(values: np.ndarray, lengths: np.ndarray, rows: np.ndarray) -> pa.Table:
    ids = pa.ListArray.from_arrays(offsets_of(lengths), values)
    return pa.table([ids, rows.astype(np.int32)], schema=_SCHEMA)


class PaddedText(Workload):
    """In memory, padded to `WIDTH` with a mask."""

    @cached_property
    def lengths(self) -> np.ndarray:
        return text_lengths(self.rows)

    @property
    def _values_path(self) -> Path:
        return self.folder / f"text-{self.rows}.bin"

    def prepare(self) -> None:
        self.write_once(self._values_path, self._write_values)

    def _write_values(self, path: Path) -> None:
        with path.open("wb") as file:
            for piece in self.pieces(1000):
                piece["ids"].chunk(0).values.to_numpy().tofile(file)

    def pieces(self, size: int) -> Iterator[pa.Table]:
        lengths = text_lengths(self.rows)
        for start in range(0, self.rows, size):
            rows = np.arange(start, min(start + size, self.rows))
            yield as_table(tokens(rows, lengths[rows]), lengths[rows], rows)

    @cached_property
    def values(self) -> np.ndarray:
        return np.fromfile(self._values_path, np.int32)

    @cached_property
    def table(self) -> pa.Table:
        return as_table(self.values, self.lengths, np.arange(self.rows))

    @cached_property
    def samples(self) -> list[Sample]:
        offsets = offsets_of(self.lengths).tolist()
        return [(self.values[offsets[row] : offsets[row + 1]], row) for row in range(self.rows)]

    def width_for(self, lengths: np.ndarray) -> int:
        return WIDTH

    def collate(self, samples: Sequence[Sample]) -> Batch:
        sequences, labels = zip(*samples, strict=True)
        lengths = np.fromiter(map(len, sequences), np.intp, len(samples))
        return padded(np.concatenate(sequences), lengths, np.array(labels), self.width_for(lengths))

    def gather(self, rows: np.ndarray) -> Batch:
        samples = self.samples
        return self.collate([samples[row] for row in rows.tolist()])

    def from_arrow(self, table: pa.Table) -> Batch:
        ids = table["ids"].combine_chunks()
        lengths = np.diff(ids.offsets.to_numpy())
        return padded(ids.flatten().to_numpy(), lengths, table["label"].to_numpy(), WIDTH)

    def expected(self, rows: np.ndarray, width: int = WIDTH) -> Batch:
        lengths = self.lengths[rows]
        return padded(tokens(rows, lengths), lengths, rows, width)


class BucketedText(PaddedText):
    """Rows of like length together, padded to one of `BOUNDARIES`."""

    def width_for(self, lengths: np.ndarray) -> int:
        longest = lengths.max()
        return next(width for width in BOUNDARIES if width >= longest)

    def index_batches(self, epoch: int) -> Iterable[np.ndarray]:
        rng = np.random.default_rng(epoch)
        order = rng.permutation(self.rows)
        buckets = np.searchsorted(BOUNDARIES, self.lengths[order]).astype(np.uint8)
        batches = list(self.cut(order[np.argsort(buckets, kind="stable")]))
        return [batches[index] for index in rng.permutation(len(batches))]

    def check(self, batch: Batch) -> None:
        width = batch["ids"].shape[1]
        if width not in BOUNDARIES:
            raise WrongOutput(f"width {width}, not one of {BOUNDARIES}")
        require_equal(batch, self.expected(batch["label"], width))


class PackedText(PaddedText):
    """Whole documents packed to `PACKED_WIDTH`. Rows are counted as documents."""

    def row_numbers(self, batch: Batch) -> np.ndarray:
        return batch["ids"][batch["ids_mask"] & (batch["positions"] == 0)]

    def check(self, batch: Batch) -> None:
        for line in range(len(batch["ids"])):
            found = {key: value[line] for key, value in batch.items()}
            require_equal(found, self._packed(self.row_numbers(found)))

    def _packed(self, documents: np.ndarray) -> Batch:
        lengths = self.lengths[documents]
        columns = {
            "ids": tokens(documents, lengths),
            "ids_mask": np.ones(lengths.sum(), bool),
            "segment_ids": np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths),
            "positions": np.concatenate([np.arange(length, dtype=np.int32) for length in lengths]),
        }
        return {key: np.pad(row, (0, PACKED_WIDTH - len(row))) for key, row in columns.items()}


class MappedText(PaddedText):
    """One Arrow IPC stream of 1,000-row chunks: the format of Hugging Face's cache."""

    @property
    def path(self) -> Path:
        return self.folder / f"text-{self.rows}.arrow"

    def prepare(self) -> None:
        super().prepare()
        self.write_once(self.path, lambda path: write_ipc(path, self.pieces(1000)))


@dataclass(frozen=True)
class StreamedText(PaddedText):
    """A folder of Parquet files. Each holds two row groups, for peers that split work by file."""

    group_rows: int = 20_000

    @property
    def path(self) -> Path:
        return self.folder / f"text-{self.rows}-{self.group_rows}"

    @property
    def files(self) -> list[str]:
        return sorted(str(path) for path in self.path.iterdir())

    def prepare(self) -> None:
        self.write_once(self.path, self._write_files)

    def _write_files(self, folder: Path) -> None:
        folder.mkdir()
        for number, piece in enumerate(self.pieces(2 * self.group_rows)):
            pq.write_table(piece, folder / f"{number:04}.parquet", row_group_size=self.group_rows)


def write_ipc(path: Path, pieces: Iterable[pa.Table]) -> None:
    with pa.ipc.new_stream(str(path), _SCHEMA) as writer:
        for piece in pieces:
            writer.write_table(piece)
