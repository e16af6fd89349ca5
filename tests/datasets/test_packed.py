import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnoload as al
from tests.support import documents, plain, seeds


def aligned(lengths):
    """Token t of document d is 100 * d + t, and its tag is its negative."""
    ids = [list(range(100 * at, 100 * at + length)) for at, length in enumerate(lengths)]
    tags = [[-token for token in row] for row in ids]
    kinds = pa.list_(pa.int32()), pa.large_list(pa.float32())
    return al.ArrowDataset({"ids": pa.array(ids, kinds[0]), "tags": pa.array(tags, kinds[1])}), ids


def segments_of(row, length):
    numbers, real = row["segment_ids"], row["ids_mask"]
    segments = [row["ids"][numbers == n].tolist() for n in range(1, numbers.max() + 1)]
    gap = [0] * (length - sum(map(len, segments)))
    assert all(segments)
    assert numbers.tolist() == [n + 1 for n, each in enumerate(segments) for _ in each] + gap
    assert row["positions"].tolist() == [at for each in segments for at in range(len(each))] + gap
    assert np.array_equal(real, numbers > 0)
    assert np.array_equal(row["tags"], np.where(real, -row["ids"], -7))
    assert not row["ids"][~real].any()
    return segments


@given(
    st.lists(st.integers(0, 25), max_size=25),
    st.integers(1, 12),
    st.sampled_from(["best_fit", "concat"]),
    st.sampled_from(["truncate", "split"]),
    st.none() | seeds,
)
def test_every_token_comes_once(kernels, lengths, length, strategy, overflow, seed):
    data, ids = aligned(lengths)
    options = {"strategy": strategy, "overflow": overflow, "pad_value": {"tags": -7}, "seed": seed}
    packed = al.pack(data, ["ids", "tags"], length, **options)
    rows = [segments_of(row, length) for row in packed]
    segments = [segment for row in rows for segment in row]
    kept = [row[:length] if overflow == "truncate" else row for row in ids if row]
    tokens = [token for segment in segments for token in segment]
    assert sorted(tokens) == [token for row in kept for token in row]
    assert all(each == list(range(each[0], each[0] + len(each))) for each in segments)
    if strategy == "best_fit":
        pieces = [row[at : at + length] for row in kept for at in range(0, len(row), length)]
        assert sorted(segments) == pieces
    else:
        assert len(packed) == -(-len(tokens) // length)
        assert seed is not None or tokens == sorted(tokens)
    assert packed.report.truncated_tokens == sum(lengths) - len(tokens)
    assert packed.report.cuts == len(segments) - len(kept)
    assert packed.report.fill == (len(tokens) / (len(packed) * length) if tokens else 0)
    loaded = [row for batch in al.DataLoader(packed, 3) for row in batch["ids"].tolist()]
    assert loaded == [row["ids"].tolist() for row in packed]


def test_best_fit_fills_rows_across_windows_in_both_kernel_forms(monkeypatch):
    data, found = documents(20_000, 199), []
    for form in "numpy", "numba":
        monkeypatch.setenv("AGNOLOAD_KERNELS", form)
        packed = al.pack(data, "ids", 256)
        found.append(packed[:]["ids"])
        assert packed.report.fill > 0.99
    assert np.array_equal(*found)
    assert np.array_equal(np.bincount(found[0].ravel())[1:], data.lengths("ids"))


def test_packs_compose_with_views_and_python_datasets():
    data = documents(30)
    packed = al.pack(al.Subset(data, range(20)) + al.Subset(data, range(20, 30)), "ids", 32)
    assert plain(packed) == plain(al.pack(data, "ids", 32)) == plain(al.pack(list(data), "ids", 32))
    assert plain(packed) != plain(al.pack(data, "ids", 32, seed=1))
    loader = al.DataLoader(al.ConcatDataset(al.random_split(packed, [0.5, 0.5], seed=0)), 4)
    assert sum(batch["ids_mask"].sum() for batch in loader) == data.lengths("ids").sum()
    assert loader.stats.padding_share == pytest.approx(1 - packed.report.fill)


COLUMNS = {
    "a": [[1], [1, 2, 3], [1] * 5],
    "b": [[1], [1], [1]],
    "positions": [[1]] * 3,
    "y": [0] * 3,
}


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ("a", {"length": 2}, "2 rows longer than 2.*row 2, of length 5.*'split'"),
        (["a", "b"], {}, "differ in length in 2 of their rows, first in row 1: 3 against 1"),
        (["a", "b"], {"pad_value": 1}, "dict"),
        (["b", "positions"], {}, "adds the key 'positions'"),
        ("y", {}, "list of numbers"),
        ("c", {}, "no column 'c'"),
        ("a", {"strategy": "first_fit"}, "strategy must be one of"),
        ("a", {"length": 0}, "length must be at least 1"),
    ],
)
def test_mistakes_fail_up_front(columns, options, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        al.pack(COLUMNS, columns, **{"length": 8} | options)
