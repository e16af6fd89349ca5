"""jax-dataloader's own backend. It indexes arrays and cannot pad."""

import jax_dataloader as jdl

from benchmarks.contenders import Epochs
from benchmarks.workloads.arrays import Arrays


def arrays(work: Arrays) -> Epochs:
    dataset = jdl.ArrayDataset(*work.arrays.values())
    loader = jdl.DataLoader(dataset, "jax", batch_size=work.batch_size, shuffle=True)
    return lambda _: (dict(zip(work.arrays, batch, strict=True)) for batch in loader)
