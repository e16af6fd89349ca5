"""A whole training run on Banking77, compilation included: buckets against padding to longest."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from benchmarks.child import in_fresh_process
from benchmarks.settings import Settings
from benchmarks.workloads import corpora
from benchmarks.workloads.base import Batch

_BATCH = 64
_EPOCHS = 5
_SEED = 0
_Loaders = Callable[[corpora.Labelled], Iterable[Any]]


def banking77(settings: Settings) -> dict[str, Any]:
    """Each run has a process of its own, so that none finds a shape already compiled."""
    data = corpora.banking77(settings.banking77, settings.size(10_003))
    found = {"epochs": _EPOCHS, "test_rows": len(data.test.labels)}
    for library in ("agnoload", "pytorch"):
        measured = in_fresh_process(f"{__name__}:run", library, data)
        found |= {f"{library}_{key}": value for key, value in measured.items()}
    return found


def run(library: str, data: corpora.Classification) -> dict[str, float]:
    from benchmarks.probes.classifier import Classifier

    load = _agnoload() if library == "agnoload" else _pytorch()
    model = Classifier(data.words, data.classes, _SEED)
    start = time.perf_counter()
    loader = load(data.train)
    for _ in range(_EPOCHS):
        for batch in loader:
            model.learn(batch)
    right = sum(model.count_right(batch) for batch in load(data.test))
    return {
        "run_s": time.perf_counter() - start,
        "accuracy": right / len(data.test.labels),
        "compilations": model.compilations,
    }


def _agnoload() -> _Loaders:
    import agnoload as al

    def load(rows: corpora.Labelled) -> Iterable[Any]:
        columns = {"ids": rows.ids, "label": rows.labels}
        buckets = al.Buckets("ids", 4)
        return al.DataLoader(
            columns, _BATCH, True, seed=_SEED, buckets=buckets, pad_last=True, backend="jax"
        )

    return load


def _pytorch() -> _Loaders:
    import torch

    def load(rows: corpora.Labelled) -> Iterable[Any]:
        samples = list(zip(rows.ids, rows.labels, strict=True))
        generator = torch.Generator().manual_seed(_SEED)
        return torch.utils.data.DataLoader(
            samples, _BATCH, True, collate_fn=_pad_to_longest, generator=generator
        )

    return load


def _pad_to_longest(samples: Sequence[tuple[np.ndarray, int]]) -> Batch:
    sequences, labels = zip(*samples, strict=True)
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate(sequences)
    valid = np.ones(len(samples), bool)
    return {"ids": ids, "ids_mask": mask, "label": np.array(labels), "valid": valid}
