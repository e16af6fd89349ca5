"""Results as one picture: every library on two workloads, then wins and losses in every race."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.lineup import RACES
from benchmarks.report.standings import Standing, short, standings
from benchmarks.results import Results
from benchmarks.runner import LIMIT, OURS, library_of

_BLUE, _RED, _GREY, _PALE = "#1f6fb5", "#d1402f", "#8a9099", "#d9dce0"
_HEADLINES = ("text", "dense")
_MEASURES = {"rate": "Rows a second", "first_batch_s": "First batch", "peak_mb": "Peak memory"}


def draw(results: Results, path: Path) -> None:
    rows = standings(results)
    lower_inches = 1.2 + 0.27 * len(rows)
    figure = Figure(figsize=(11, 4.2 + lower_inches), dpi=110, layout="constrained")
    upper, lower = figure.subfigures(2, height_ratios=[4.2, lower_inches])
    upper.suptitle("Rows a second, shuffled, to numpy (median and range)", weight="bold")
    for axes, name in zip(upper.subplots(1, 2), _HEADLINES, strict=True):
        _rates(axes, name, results)
    lower.suptitle(
        "How many times better than the fastest peer (red: agnoload loses)", weight="bold"
    )
    panels = lower.subplots(1, 3, sharey=True, width_ratios=[1.6, 1, 1])
    for axes, (key, title) in zip(panels, _MEASURES.items(), strict=True):
        _advantages(axes, rows, key, title)
    panels[0].set_yticks(range(len(rows)), [f"{row.title}  ({row.peer_name})" for row in rows])
    panels[0].set_ylim(max(len(rows), 1) - 0.4, -0.6)
    note = "{processor}, {cores} cores".format(**results.machine) + ", quick run" * results.quick
    lower.supxlabel(note, size=9, color=_GREY)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def _plain(axes: Axes, title: str) -> None:
    axes.set_title(title, size=10)
    axes.spines[:].set_visible(False)
    axes.tick_params(which="both", length=0, labelsize=9, labelbottom=False)


def _rates(axes: Axes, race: str, results: Results) -> None:
    _plain(axes, RACES[race].title)
    entries = results.races.get(race, {}).get("contenders", {})
    names = sorted((n for n in entries if "rate" in entries[n]), key=lambda n: entries[n]["rate"])
    for place, name in enumerate(names):
        entry = entries[name]
        colour = {OURS: _BLUE, LIMIT: _PALE}.get(library_of(name), _GREY)
        axes.barh(place, entry["rate"], color=colour)
        axes.hlines(place, entry["slowest"], entry["fastest"], color="black", linewidth=0.8)
        axes.text(entry["fastest"], place, f"  {short(entry['rate'])}", va="center", size=9)
    axes.set_yticks(range(len(names)), names)
    axes.margins(x=0.16, y=0.01)


def _advantages(axes: Axes, rows: Sequence[Standing], key: str, title: str) -> None:
    ratios = [row.advantage(key) for row in rows]
    axes.set_xscale("log")
    _plain(axes, title)
    axes.axvline(1, color="black", linewidth=0.8)
    for place, ratio in enumerate(ratios):
        colour = _BLUE if ratio >= 1 else _RED
        axes.barh(place, ratio - 1, left=1, color=colour)
        axes.text(max(ratio, 1), place, f" {short(ratio)}x", va="center", size=9, color=colour)
    least, most = min([0.8, *ratios]), max([2, *ratios])
    axes.set_xlim(least / 1.05, most * (most / least) ** 0.25)
