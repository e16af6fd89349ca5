"""Where a loader stands."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Mark(NamedTuple):
    """What it takes to bring a user's own sampler or iterable back to a step."""

    # The batches to skip, after loading `own` if there is one; and a checksum of their indices.
    replay: int = 0
    indices: int = 0
    # The times it was iterated before this epoch.
    passes: int = 0
    # The workers among which an iterable split itself; 0 if it did not.
    readers: int = 0
    own: Any = None


@dataclass(slots=True)
class Position:
    """A loader shares this with its newest iterator, which counts deliveries in it."""

    seed: int
    epoch: int
    step: int = 0
    mark: Mark | None = None
    restored: bool = False
    # The step at which the iterator began, and the one at which the epoch ends, once known.
    first: int | None = None
    steps: int | None = None
    # Whether the iterator has met that end.
    ended: bool = False

    @property
    def has_moved(self) -> bool:
        return self.ended or (self.first is not None and self.step > self.first)

    @property
    def is_done(self) -> bool:
        return self.ended or (self.has_moved and self.step == self.steps)

    def following(self) -> "Position":
        return Position(self.seed, self.epoch + 1)

    def unstarted(self) -> "Position":
        return Position(self.seed, self.epoch, self.step, self.mark, self.restored)
