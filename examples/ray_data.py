"""Ray Data prepares the rows; agnoload re-batches and pads its Arrow batches for JAX.

Starts a Ray of its own on loopback, with no dashboard or usage reports. Needs `ray[data]`.

    python examples/ray_data.py
"""

import argparse
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import pyarrow as pa

import agnoload as al

LENGTH = 16


@contextmanager
def local_ray() -> Iterator[Any]:
    """The `ray` module, on a cluster that talks to no other machine. On a real one, `ray.init`."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, this keeps Ray on loopback everywhere. Ray reads it on import.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()  # Or Ray saves one in the home folder.
    import ray

    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        try:
            # Even with the dashboard off, this server asks clouds' metadata addresses where it is.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(
                    address="local",
                    num_cpus=2,
                    resources={"TPU": 0},  # Having found one, Ray would ask them about it too.
                    include_dashboard=False,
                    object_store_memory=200_000_000,
                    logging_level=logging.ERROR,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=folder,
                )
            ray.data.DataContext.get_current().enable_progress_bars = False
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            yield ray
        finally:
            ray.shutdown()


def tokenise(table: pa.Table) -> pa.Table:
    """Stands in for the heavy work: a number's tokens are the bytes of its square."""
    ids = [list(str(number**2).encode()) for number in table["id"].to_pylist()]
    return table.append_column("ids", pa.array(ids, pa.list_(pa.int32())))


class ArrowBatches(al.IterableDataset):
    """Asks Ray afresh in each epoch. Its batches may be of any size."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[pa.Table]:
        return iter(self.dataset.iter_batches(batch_size=None, batch_format="pyarrow"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=10_000)
    args = parser.parse_args()

    with local_ray() as ray:
        prepared = ray.data.range(args.rows).map_batches(tokenise, batch_format="pyarrow")
        loader = al.DataLoader(
            ArrowBatches(prepared),
            batch_size=64,
            collate_fn=al.PadCollator(length=LENGTH),
            pad_last=True,
            backend="jax",
        )
        for epoch in range(2):
            rows, shapes = [], set()
            for batch in loader:
                rows += batch["id"][batch["valid"]].tolist()
                shapes.add(batch["ids"].shape)
            print(f"epoch {epoch}: {len(rows):,} rows, {len(set(rows)):,} distinct, in {shapes}")


if __name__ == "__main__":
    main()
