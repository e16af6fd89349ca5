"""Gathered rows of a column: what a source hands to a collator.

A `Dense` holds fresh memory, which a batch may keep. A `Ragged` has not copied its values yet.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np

from agnoload.kernels.forms import form
from agnoload.kernels.memory import Array, address_of, allocate


class Rows(ABC):
    __slots__ = ()

    @abstractmethod
    def take(self, order: Array) -> Rows:
        """The rows at `order`."""

    @classmethod
    @abstractmethod
    def join(cls, parts: Sequence[Self]) -> Rows:
        """The rows of all `parts`, end to end."""

    @abstractmethod
    def samples(self) -> list[Any]:
        """One Python value a row, as `dataset[i]` shows it."""

    @abstractmethod
    def describe(self) -> str:
        """The type of a row, the same however Arrow stored it. Checkpoints record its hash."""


@dataclass(slots=True)
class Dense(Rows):
    array: Array

    def take(self, order: Array) -> Dense:
        return Dense(self.array.take(order, axis=0))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Dense:
        return Dense(np.concatenate([part.array for part in parts]))

    def samples(self) -> list[Any]:
        return list(self.array)

    def describe(self) -> str:
        return _describe_array(self.array.dtype, self.array.shape[1:])


@dataclass(slots=True)
class Text(Rows):
    """Strings or bytes, which stay Python objects."""

    values: list[Any]

    def take(self, order: Array) -> Text:
        return Text([self.values[i] for i in order.tolist()])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Text:
        return Text(list(chain.from_iterable(part.values for part in parts)))

    def samples(self) -> list[Any]:
        return self.values

    def describe(self) -> str:
        return "text"


@dataclass(slots=True)
class Ragged(Rows):
    """Row i is `lengths[i]` items at `addresses[i]`, in memory that `owner` keeps alive."""

    addresses: Array
    lengths: Array
    dtype: np.dtype[Any]
    item_shape: tuple[int, ...]
    owner: object

    @classmethod
    def over(cls, values: Array, lengths: Array) -> Ragged:
        """Rows that lie end to end in `values`."""
        values = np.ascontiguousarray(values)
        size = values.dtype.itemsize * math.prod(values.shape[1:])
        addresses = address_of(values) + starts_of(lengths) * size
        return cls(addresses, lengths, values.dtype, values.shape[1:], values)

    @property
    def item_size(self) -> int:
        return self.dtype.itemsize * math.prod(self.item_shape)

    def cut(self, skipped: Array | int, lengths: Array) -> Ragged:
        """`lengths` items of each row, after its first `skipped`."""
        addresses = self.addresses + skipped * self.item_size
        return Ragged(addresses, lengths, self.dtype, self.item_shape, self.owner)

    def copy_into(self, out: Array, targets: Array) -> None:
        """Writes row i at item `targets[i]` of the flat bytes `out`."""
        size = self.item_size
        form(out.nbytes).copy_spans(self.addresses, self.lengths * size, targets * size, out)

    def flatten(self) -> Array:
        values, out = allocate((int(self.lengths.sum()), *self.item_shape), self.dtype)
        self.copy_into(out, starts_of(self.lengths))
        return values

    def take(self, order: Array) -> Ragged:
        addresses, lengths = self.addresses[order], self.lengths[order]
        return Ragged(addresses, lengths, self.dtype, self.item_shape, self.owner)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Ragged:
        addresses = np.concatenate([part.addresses for part in parts])
        lengths = np.concatenate([part.lengths for part in parts])
        owners = [part.owner for part in parts]
        return Ragged(addresses, lengths, parts[0].dtype, parts[0].item_shape, owners)

    def samples(self) -> list[Any]:
        return _split(self.flatten(), self.lengths)

    def describe(self) -> str:
        return f"list of {_describe_array(self.dtype, self.item_shape)}"

    def __reduce__(self) -> tuple[Any, ...]:
        # An address means nothing in another process.
        return Ragged.over, (self.flatten(), self.lengths)


@dataclass(slots=True)
class Nested(Rows):
    """Row i is the next `lengths[i]` rows of `items`."""

    lengths: Array
    items: Rows

    def take(self, order: Array) -> Nested:
        lengths = self.lengths[order]
        return Nested(lengths, self.items.take(spread(starts_of(self.lengths)[order], lengths)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Nested:
        lengths = np.concatenate([part.lengths for part in parts])
        return Nested(lengths, join([part.items for part in parts]))

    def samples(self) -> list[Any]:
        return _split(self.items.samples(), self.lengths)

    def describe(self) -> str:
        return f"list of {self.items.describe()}"


@dataclass(slots=True)
class Record(Rows):
    """Named fields; or, if `positional`, the fields 0, 1, ... of a tuple."""

    fields: dict[Hashable, Rows]
    positional: bool = False

    def take(self, order: Array) -> Record:
        fields = {name: field.take(order) for name, field in self.fields.items()}
        return Record(fields, self.positional)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Record:
        fields = {name: join([part.fields[name] for part in parts]) for name in parts[0].fields}
        return Record(fields, parts[0].positional)

    def samples(self) -> list[Any]:
        rows = zip(*(field.samples() for field in self.fields.values()), strict=True)
        if self.positional:
            return list(rows)
        return [dict(zip(self.fields, row, strict=True)) for row in rows]

    def describe(self) -> str:
        fields = sorted(f"{name}: {field.describe()}" for name, field in self.fields.items())
        return f"{{{', '.join(fields)}}}"


def join(parts: Sequence[Rows]) -> Rows:
    return parts[0] if len(parts) == 1 else type(parts[0]).join(parts)


def as_ragged(rows: Rows) -> Ragged:
    """Also takes dense rows that have an axis, as sequences of one length."""
    if isinstance(rows, Ragged):
        return rows
    assert isinstance(rows, Dense)
    count, length, *item_shape = rows.array.shape
    return Ragged.over(rows.array.reshape(count * length, *item_shape), np.full(count, length))


def is_text(rows: Rows) -> bool:
    """Whether these are strings, or lists of strings to any depth."""
    return is_text(rows.items) if isinstance(rows, Nested) else isinstance(rows, Text)


def starts_of(lengths: Array) -> Array:
    starts: Array = lengths.cumsum() - lengths
    return starts


def spread(starts: Array, lengths: Array) -> Array:
    """The ranges `starts[i]:starts[i] + lengths[i]`, end to end."""
    shifts: Array = (starts - starts_of(lengths)).repeat(lengths)
    return shifts + np.arange(len(shifts))


def _split(values: Any, lengths: Array) -> list[Any]:
    return [values[start:stop] for start, stop in pairwise([0, *lengths.cumsum().tolist()])]


def _describe_array(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{dtype.name}{list(shape)}" if shape else dtype.name
