"""`torch.utils.data.DataLoader`: as tutorials use it, and at its fastest."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.contenders import Epochs
from benchmarks.workloads.base import Batch, Workload

# As in its workers. Stacking on several threads is many times slower when a core is busy.
torch.set_num_threads(1)


def _to_numpy(loader: DataLoader, keys: Sequence[str]) -> Epochs:
    return lambda _: (
        {key: tensor.numpy() for key, tensor in zip(keys, batch, strict=True)} for batch in loader
    )


def _workers(count: int) -> dict[str, Any]:
    # More workers than cores is one of the set-ups tried.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return {"num_workers": count, "persistent_workers": count > 0}


def tensor_dataset(work: Any) -> Epochs:
    dataset = TensorDataset(*map(torch.from_numpy, work.arrays.values()))
    return _to_numpy(DataLoader(dataset, work.batch_size, shuffle=True), list(work.arrays))


def padded_sequences(work: Any) -> Epochs:
    def collate(samples: Sequence[tuple[np.ndarray, int]]) -> tuple[torch.Tensor, ...]:
        sequences, labels = zip(*samples, strict=True)
        lengths = np.array([len(sequence) for sequence in sequences])
        width = work.width_for(lengths)
        ids = pad_sequence([torch.from_numpy(row) for row in sequences], batch_first=True)
        ids = torch.nn.functional.pad(ids, (0, width - ids.shape[1]))
        mask = torch.arange(width) < torch.from_numpy(lengths)[:, None]
        return ids, mask, torch.tensor(labels, dtype=torch.int32)

    loader = DataLoader(work.samples, work.batch_size, shuffle=True, collate_fn=collate)
    return _to_numpy(loader, ["ids", "ids_mask", "label"])


def samples(work: Any, workers: int) -> Epochs:
    loader = DataLoader(work.samples, work.batch_size, shuffle=True, **_workers(workers))
    return _to_numpy(loader, ["features", "label"])


class _WholeBatches:
    """Both a dataset that is indexed by an array of rows, and the sampler of those arrays."""

    def __init__(self, work: Workload) -> None:
        self._work = work
        self._epochs = itertools.count()

    def __getitem__(self, rows: np.ndarray) -> Batch:
        return self._work.gather(rows)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self._work.index_batches(next(self._epochs)))


def tuned(work: Workload, workers: int = 0) -> Epochs:
    """One call a batch into the hand-written numpy collate, and no tensors."""
    batches = _WholeBatches(work)
    # `dict` stands in for the default conversion, which would make tensors.
    loader = DataLoader(batches, None, sampler=batches, collate_fn=dict, **_workers(workers))
    return lambda _: loader
