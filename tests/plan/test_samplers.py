from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data as theirs

import agnoload as al
from tests.support import numbered, rows_in

SAMPLERS = {
    "sequential": lambda: al.SequentialSampler(range(20)),
    "random": lambda: al.RandomSampler(range(20), seed=1),
    "replacement": lambda: al.RandomSampler(range(20), True, 33, seed=1),
    "cycles": lambda: al.RandomSampler(range(20), num_samples=45, seed=1),
    "subset": lambda: al.SubsetRandomSampler([3, 5, 8, 13, 19], seed=1),
    "weighted": lambda: al.WeightedRandomSampler(range(20), 30, seed=1),
    "weighted, once": lambda: al.WeightedRandomSampler(range(20), 9, False, seed=1),
    "distributed": lambda: al.DistributedSampler(range(20), 3, 1),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_gives_the_same_epochs_alone_and_in_a_loader(name):
    alone, loader = SAMPLERS[name](), al.DataLoader(numbered(20), 4, sampler=SAMPLERS[name]())
    batched = al.DataLoader(numbered(20), batch_sampler=al.BatchSampler(SAMPLERS[name](), 4, False))
    epochs = [list(alone) for _ in range(3)]
    assert [rows_in(loader) for _ in range(3)] == [rows_in(batched) for _ in range(3)] == epochs
    assert (epochs[0] == epochs[1]) == (name == "sequential")
    assert len(alone) == len(epochs[0])
    alone.set_epoch(1)
    assert list(alone) == epochs[1]


def test_without_replacement_rows_are_used_up_before_they_repeat():
    drawn = list(SAMPLERS["cycles"]())
    assert sorted(drawn[:20]) == sorted(drawn[20:40]) == list(range(20))


@pytest.mark.parametrize("replacement", [True, False])
def test_draws_follow_the_weights(replacement):
    sampler = al.WeightedRandomSampler([1, 0, 3, 6], 2, replacement, seed=0)
    firsts = Counter(next(iter(sampler)) for _ in range(3000))
    assert [firsts[row] / 3000 for row in range(4)] == pytest.approx([0.1, 0, 0.3, 0.6], abs=0.03)
    assert not firsts[1]
    assert replacement or all(len(set(sampler)) == 2 for _ in range(50))


@given(st.integers(1, 30), st.integers(1, 6), st.booleans())
def test_ranks_split_rows_as_in_pytorch(size, count, drop_last):
    def ranks(library, shuffle):
        options = {"shuffle": shuffle, "drop_last": drop_last}
        return [
            list(library.DistributedSampler(range(size), count, r, **options)) for r in range(count)
        ]

    def repeats(parts):
        return sorted(Counter(row for part in parts for row in part).values())

    assert ranks(al, False) == ranks(theirs, False)
    assert repeats(ranks(al, True)) == repeats(ranks(theirs, True))


@given(st.lists(st.integers()), st.integers(1, 5), st.booleans())
def test_batch_sampler_is_pytorchs(indices, size, drop_last):
    ours, expected = (library.BatchSampler(indices, size, drop_last) for library in (al, theirs))
    assert (len(ours), list(ours)) == (len(expected), list(expected))


def test_a_subclass_may_iterate_its_own_way():
    class Backwards(al.SequentialSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    assert rows_in(al.DataLoader(numbered(3), 2, sampler=Backwards(range(3)))) == [2, 1, 0]


def test_a_python_dataset_may_have_keys_of_its_own():
    class Words:
        def __getitem__(self, word):
            return {"row": len(word)}

    assert rows_in(al.DataLoader(Words(), 2, sampler=["a", "abc"])) == [1, 3]


@pytest.mark.parametrize("index", [4, -5, 2**63 - 1, np.uint64(2**64 - 1)])
def test_an_index_out_of_range_never_reaches_a_kernel(kernels, index):
    with pytest.raises(IndexError, match="4 rows"):
        list(al.DataLoader(numbered(4), sampler=[index]))
    with pytest.raises(IndexError, match="4 rows"):
        al.DataLoader(numbered(4), sampler=al.SubsetRandomSampler([index]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: al.WeightedRandomSampler([1, -1], 1), r"weights\[1\] is -1"),
        (lambda: al.WeightedRandomSampler([0, 0], 1), "above zero"),
        (lambda: al.WeightedRandomSampler([1, 0], 2, False), "only 1 weights"),
        (lambda: al.RandomSampler([], num_samples=2), "empty"),
        (lambda: al.RandomSampler([1], generator=np.random.default_rng(), seed=0), "not both"),
        (lambda: al.DistributedSampler([1]), "needs num_replicas and rank"),
        (lambda: al.DistributedSampler([1], 2, 2), "rank must be at most 1"),
        (lambda: al.BatchSampler([1], 0, False), "batch_size must be at least 1"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
