"""Real text as word ids. The files are the user's own: nothing is downloaded."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.settings import Skipped


@dataclass(frozen=True)
class Labelled:
    ids: list[np.ndarray]
    labels: np.ndarray


@dataclass(frozen=True)
class Classification:
    train: Labelled
    test: Labelled
    words: int
    classes: int


def _numbering(names: Iterable[str], start: int) -> dict[str, int]:
    return {name: number for number, name in enumerate(sorted(set(names)), start)}


def _ids(words: list[str], vocabulary: dict[str, int]) -> np.ndarray:
    """0 stands for an unknown word."""
    return np.array([vocabulary.get(word, 0) for word in words], np.int32)


def wikitext(path: Path | None) -> list[np.ndarray]:
    """One document for each line that is not blank."""
    if path is None:
        raise Skipped("needs --wikitext")
    lines = [words for line in path.read_text("utf-8").splitlines() if (words := line.split())]
    vocabulary = _numbering((word for words in lines for word in words), 1)
    return [_ids(words, vocabulary) for words in lines]


def banking77(folder: Path | None, most_rows: int) -> Classification:
    if folder is None:
        raise Skipped("needs --banking77")
    train, test = (_queries(folder / name, most_rows) for name in ("train.csv", "test.csv"))
    vocabulary = _numbering((word for words, _ in train for word in words), 1)
    classes = _numbering((label for _, label in train + test), 0)

    def encode(rows: list[tuple[list[str], str]]) -> Labelled:
        labels = np.array([classes[label] for _, label in rows], np.int32)
        return Labelled([_ids(words, vocabulary) for words, _ in rows], labels)

    return Classification(encode(train), encode(test), len(vocabulary) + 1, len(classes))


def _queries(path: Path, most_rows: int) -> list[tuple[list[str], str]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    stride = -(-len(rows) // most_rows)  # The files are grouped by label.
    return [
        (re.findall(r"\w+|[^\w\s]", row["text"].lower()), row["category"]) for row in rows[::stride]
    ]
