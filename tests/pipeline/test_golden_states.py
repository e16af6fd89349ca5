"""States saved by a release, and the batches that must follow them in every later one.

`python -m tests.pipeline.test_golden_states` records the kinds that the file lacks. It never
rewrites one: if a test here fails, users' checkpoints would resume on other rows.
"""

import json
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import agnoload as al
from tests.pipelines import PIPELINES
from tests.support import documents, numbered, plain

FILE = Path(__file__).parent.parent / "data" / "states-v1.json"
SAVED_AFTER, FOLLOWING = 2, 7


def _shuffled(data, **options):
    return al.DataLoader(data, 4, shuffle=True, seed=7, **options)


def _many_documents():
    return documents(9000, longest=7)


def _stratified(_):
    data = al.ArrowDataset({"row": np.arange(40), "label": np.arange(40) % 3})
    return _shuffled(al.random_split(data, [0.5, 0.5], seed=1, stratify="label")[0])


def _add_noise(batch, rng):
    # The raw stream, since numpy may change what the methods of a Generator make of it.
    return {**batch, "noise": rng.bit_generator.random_raw(1) >> np.uint64(40)}


# Large inputs take other paths: a Feistel network, and several windows of packing.
KINDS = PIPELINES | {
    "5,000 rows": lambda _: _shuffled(numbered(5000)),
    "2**40 rows": lambda _: _shuffled(range(2**40)),
    "large buckets": lambda _: _shuffled(
        _many_documents(), buckets=al.Buckets("ids", 2, multiple_of=1)
    ),
    "large pack": lambda _: _shuffled(al.pack(_many_documents(), "ids", 8)),
    "large mix": lambda _: _shuffled(al.mix([numbered(9000), numbered(5000, 9000)], [1, 2])),
    "stratified": _stratified,
    "distributed": lambda _: al.DataLoader(
        numbered(21), 2, sampler=al.DistributedSampler(range(21), 2, 1, seed=4)
    ),
    "own transform": lambda _: _shuffled(numbered(20), transform=_add_noise),
}


def recorded():
    return json.loads(FILE.read_text("utf-8"))


def test_every_kind_of_pipeline_has_a_state():
    assert recorded().keys() == KINDS.keys()


@pytest.mark.parametrize("name", KINDS)
def test_a_released_state_is_followed_by_the_same_batches(name, kernels, tmp_path):
    golden, loader = recorded()[name], KINDS[name](tmp_path)
    loader.load_state_dict(golden["state"])
    assert plain(islice(loader.repeat(), FOLLOWING)) == golden["batches"]


def record_new_kinds():
    kinds = recorded() if FILE.exists() else {}
    for name in [name for name in KINDS if name not in kinds]:
        with tempfile.TemporaryDirectory() as folder:
            loader = KINDS[name](Path(folder))
            batches = loader.repeat()
            list(islice(batches, SAVED_AFTER))
            kinds[name] = {
                "state": loader.state_dict(),
                "batches": plain(islice(batches, FOLLOWING)),
            }
    lines = [json.dumps({name: kind}, separators=(",", ":"))[1:-1] for name, kind in kinds.items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    record_new_kinds()
