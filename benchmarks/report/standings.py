"""agnoload's fastest set-up beside the fastest peer, race by race."""

import contextlib
from typing import NamedTuple

from benchmarks.child import Failed
from benchmarks.lineup import CONTESTED, RACES
from benchmarks.race import Entry
from benchmarks.results import Results
from benchmarks.runner import OURS
from benchmarks.settings import Skipped


class Standing(NamedTuple):
    title: str
    our_name: str
    ours: Entry
    peer_name: str
    peer: Entry

    def advantage(self, key: str) -> float:
        """Above 1 where agnoload is better: faster, sooner or smaller."""
        ratio = self.ours[key] / self.peer[key]
        return ratio if key == "rate" else 1 / ratio


def standings(results: Results) -> list[Standing]:
    found = []
    for name in CONTESTED:
        with contextlib.suppress(Skipped, Failed):
            ours, peer = results.fastest(name, OURS), results.fastest(name)
            found.append(Standing(RACES[name].title, *ours, *peer))
    return found


def short(number: float) -> str:
    """Three significant digits, with k or M for large numbers."""
    number = float(f"{number:.3g}")
    for scale, suffix in [(1e9, "G"), (1e6, "M"), (1e3, "k")]:
        if abs(number) >= scale:
            return f"{number / scale:.3g}{suffix}"
    return f"{number:.3g}"
