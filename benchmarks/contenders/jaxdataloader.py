"""jax-dataloader's own backend. It indexes arrays and cannot pad."""

import sys

from benchmarks.contenders import Epochs
from benchmarks.workloads.arrays import Arrays

# It imports these if they are installed, which would count against its memory. It needs torch.
sys.modules.update(dict.fromkeys(["datasets", "tensorflow"]))

import jax_dataloader as jdl  # noqa: E402


def arrays(work: Arrays) -> Epochs:
    dataset = jdl.ArrayDataset(*work.arrays.values())
    loader = jdl.DataLoader(dataset, "jax", batch_size=work.batch_size, shuffle=True)
    return lambda _: (dict(zip(work.arrays, batch, strict=True)) for batch in loader)
