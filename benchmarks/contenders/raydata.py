"""Ray Data, on a local cluster that stays on loopback (see the variables in `child.py`)."""

import atexit
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray
import ray.data
from ray._private.node import Node

from benchmarks.contenders import Epochs
from benchmarks.settings import CORES
from benchmarks.workloads.base import Batch
from benchmarks.workloads.text import StreamedText


def _start() -> None:
    folder = tempfile.mkdtemp(prefix="ray")  # Not under the scratch folder: socket paths are short.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    atexit.register(ray.shutdown)
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()  # Or Ray saves one in the home folder.
    # Even with the dashboard and usage reports off, the API server asks three clouds' metadata
    # addresses where it is running. There is no switch for that, and Ray Data does without it.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(
            address="local",
            num_cpus=CORES,
            resources={"TPU": 0},  # Having found one, Ray would ask a metadata address about it.
            include_dashboard=False,
            object_store_memory=2_000_000_000,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _batches(dataset: ray.data.Dataset, work: Any, **options: Any) -> Iterator[Batch]:
    for table in dataset.iter_batches(
        batch_size=work.batch_size, batch_format="pyarrow", **options
    ):
        yield work.from_arrow(table)


def in_memory(work: Any) -> Epochs:
    _start()
    dataset = ray.data.from_arrow(work.table, override_num_blocks=CORES).materialize()
    return lambda epoch: _batches(dataset.random_shuffle(seed=epoch), work)


def streamed(work: StreamedText) -> Epochs:
    """Ray's advice for data that is not to be held whole: shuffle the files, then a buffer."""
    _start()
    dataset = ray.data.read_parquet(work.files, shuffle="files")
    return lambda epoch: _batches(
        dataset, work, local_shuffle_buffer_size=work.group_rows, local_shuffle_seed=epoch
    )
