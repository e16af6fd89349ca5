"""Runs the contenders of one workload in turns, so that all meet the same noise."""

import contextlib
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.child import Child, Failed
from benchmarks.memory import tree_megabytes
from benchmarks.runner import OURS, Contender
from benchmarks.settings import Settings, Skipped
from benchmarks.workloads.base import Workload

Entry = dict[str, Any]
_CAPPED_TURNS_APART = 4


@dataclass(frozen=True)
class Race:
    name: str
    title: str
    workload: type[Workload]
    rows: int
    batch_size: int
    contenders: Sequence[Contender]
    backend: str = "numpy"
    turns: int = 9
    whole_epochs: bool = False  # Where a part of one would mostly show the depth of read-ahead.

    def sized(self, settings: Settings) -> Workload:
        rows = settings.size(self.rows)
        return self.workload(settings.scratch, rows, self.batch_size, self.backend)


@contextlib.contextmanager
def recording_trouble(entry: Entry) -> Iterator[None]:
    """One measurement that cannot be made must not cost the others."""
    try:
        yield
    except (Skipped, Failed) as trouble:
        entry.clear()
        entry["skipped" if isinstance(trouble, Skipped) else "failed"] = str(trouble)


def in_trouble(entry: Entry) -> bool:
    return "skipped" in entry or "failed" in entry


class _Lane:
    """A contender's process, and what has been measured of it."""

    def __init__(self, contender: Contender, child: Child, settings: Settings) -> None:
        self.contender, self.child, self.entry = contender, child, {}
        self._settings = settings
        self._rates: list[float] = []
        self._offers = itertools.count()

    def wait_until_loaded(self) -> None:
        self.child.receive()

    def start(self) -> None:
        """Reading memory slows a process, so it is watched only while nothing is timed."""
        self.entry["first_batch_s"] = self.child.call("first_batch")
        self._note_memory()
        self.child.send("verify")
        self.entry["checked"] = self.child.receive(self._note_memory)
        if self.contender.library == OURS:  # It loads numba once it has copied enough.
            self.child.send("turn", self._settings.turn_seconds)
            self.child.receive(self._note_memory)
        self._note_memory()

    def _note_memory(self) -> None:
        self.entry["peak_mb"] = max(self.entry.get("peak_mb", 0), tree_megabytes(self.child.pid))

    def take_turn(self) -> None:
        if next(self._offers) % _CAPPED_TURNS_APART and self.entry.get("capped"):
            return  # Its turns are long, so it takes fewer, spread over the same time.
        rate, capped = self.child.call("turn", self._settings.turn_seconds)
        self._rates.append(rate)
        self.entry |= {
            "rate": statistics.median(self._rates),
            "slowest": min(self._rates),
            "fastest": max(self._rates),
            "turns": len(self._rates),
            "capped": capped or self.entry.get("capped", False),
        }


def run_race(race: Race, libraries: Sequence[str], settings: Settings) -> dict[str, Any]:
    work = race.sized(settings)
    contenders = [each for each in race.contenders if each.library in libraries]
    cap = math.inf if race.whole_epochs else settings.cap_seconds
    work.prepare()
    with contextlib.ExitStack() as stack:
        lanes = [
            _Lane(each, stack.enter_context(Child(each.variables)), settings) for each in contenders
        ]
        for lane in lanes:
            stack.callback(lane.child.dismiss)
            lane.child.send("benchmarks.runner:Runner", work, lane.contender, cap)
        turns = [_Lane.take_turn] * settings.repeats(race.turns)
        for number, step in enumerate([_Lane.wait_until_loaded, _Lane.start, *turns]):
            for lane in reversed(lanes) if number % 2 == 0 else lanes:
                if not in_trouble(lane.entry):
                    with recording_trouble(lane.entry):
                        step(lane)
                    if in_trouble(lane.entry):
                        lane.child.dismiss()  # Or its workers would slow the others.
    entries = {each.name: {"skipped": "left out"} for each in race.contenders}
    entries |= {lane.contender.name: lane.entry for lane in lanes}
    return {"rows": work.rows, "batch_size": work.batch_size, "contenders": entries}
