"""What a loader has delivered. The hot path only appends a note; sums are made when needed."""

from collections.abc import Hashable

from agnoload.pipeline.assemble import Note


class Stats:
    """Totals since the loader was made, for this host. Prints as a short report."""

    def __init__(self) -> None:
        self._notes: list[Note] = []
        self._batches = self._rows = 0
        self._tokens = self._cells = self._waited = self._elapsed = 0.0
        self._shapes: set[Hashable] = set()

    def _settle(self) -> "Stats":
        if count := len(self._notes):
            rows, tokens, cells, shapes = zip(*self._notes[:count], strict=True)
            del self._notes[:count]
            self._batches += count
            self._rows += int(sum(rows))
            self._tokens += sum(tokens)
            self._cells += sum(cells)
            self._shapes.update(shapes)
        return self

    @property
    def batches(self) -> int:
        return self._settle()._batches

    @property
    def rows(self) -> int:
        """Without the filler rows of `pad_last`."""
        return self._settle()._rows

    @property
    def wait_seconds(self) -> float:
        """Time that the loop spent waiting for batches."""
        return self._waited

    @property
    def wait_share(self) -> float:
        """That time as a share of the loop's."""
        return min(self._waited / self._elapsed, 1.0) if self._elapsed else 0.0

    @property
    def padding_share(self) -> float:
        """The share of padding among the cells of padded or packed columns."""
        return float(1 - self._tokens / self._cells) if self._settle()._cells else 0.0

    @property
    def distinct_shapes(self) -> int:
        return len(self._settle()._shapes)

    def __repr__(self) -> str:
        return (
            f"{self.batches:,} batches, {self.rows:,} rows; distinct shapes: "
            f"{self.distinct_shapes}; padding: {self.padding_share:.1%}; waited for data: "
            f"{self.wait_seconds:.2f} s, {self.wait_share:.1%} of the loop"
        )
