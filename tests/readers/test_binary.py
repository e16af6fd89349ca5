import pickle
import struct

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from agnoload.datasets.arrow import ArrowDataset
from agnoload.readers.read import read

TABLE = pa.table({"ids": [[n] * (n % 4) for n in range(12)], "n": range(12), "text": ["é"] * 12})


def ipc(table, new=pa.ipc.new_file, compression=None):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, 5)
    return sink.getvalue().to_pybytes()


def parquet(table):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=5)
    return sink.getvalue().to_pybytes()


FILES = {
    "file.arrow": ipc(TABLE),
    "stream.arrow": ipc(TABLE, pa.ipc.new_stream),
    "compressed.feather": ipc(TABLE, compression="zstd"),
    "data.parquet": parquet(TABLE),
    "whole.parquet.gz": pa.compress(parquet(TABLE), "gzip", asbytes=True),
    "whole.arrow.zst": pa.compress(ipc(TABLE), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FILES)
def test_rows_columns_and_types(write, name):
    path = write(name, FILES[name])
    assert read(path).table.to_pydict() == TABLE.to_pydict()
    picked = read(path, columns=["text", "n"], types={"n": "int8"}).table
    assert picked.schema == pa.schema({"text": pa.string(), "n": pa.int8()})


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_anywhere_is_an_error_that_names_it(write, name):
    for size in range(0, len(FILES[name]), 8 if name == "stream.arrow" else 97):
        with pytest.raises((ValueError, OSError), match=name):
            read(write(name, FILES[name][:size]))


def test_offsets_that_point_outside_are_refused(write):
    good, bad = struct.pack("<5i", 0, 0, 1, 3, 6), struct.pack("<5i", 0, 0, 1 << 30, 3, 6)
    with pytest.raises(ValueError, match=r"file\.arrow"):
        read(write("file.arrow", FILES["file.arrow"].replace(good, bad)))


def test_a_flipped_bit_in_saved_parquet_is_noticed(tmp_path):
    path = tmp_path / "data.parquet"
    ArrowDataset({"x": np.random.default_rng(0).random(1000)}).save(path)
    contents = bytearray(path.read_bytes())
    contents[4000] ^= 1
    path.write_bytes(contents)
    with pytest.raises(OSError, match=r"data\.parquet.*checksum"):
        read(path)


def test_ipc_files_are_mapped_and_never_joined(write):
    paths = [write(f"{n}.arrow", FILES[name]) for n in range(20) for name in list(FILES)[:2]][1::2]
    before = pa.total_allocated_bytes()
    data = read(paths)
    assert data[237]["ids"].tolist() == [9]
    assert pa.total_allocated_bytes() <= before
    assert data.table["ids"].num_chunks == 60


def test_an_unnamed_pandas_index_is_left_out(tmp_path):
    pd.DataFrame({"a": [1, 2, 3]}).iloc[[2, 0, 1]].to_parquet(tmp_path / "data.parquet")
    assert read(tmp_path).table.to_pydict() == {"a": [3, 1, 2]}


def test_shards_get_a_type_that_holds_them_all(write):
    first = pa.table({"x": pa.array([1], pa.int8()), "ids": [[]]})
    second = pa.table({"ids": [[2]], "x": [2**40]})
    paths = [write("a.parquet", parquet(first)), write("b.parquet", parquet(second))]
    assert read(paths).table.to_pydict() == {"x": [1, 2**40], "ids": [[], [2]]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": [2], "b": [3]}, r"b\.parquet.*columns=\['a'\]"),
        ({"a": ["x"]}, r"string in .*b\.parquet"),
    ],
)
def test_shards_that_disagree_name_the_file(write, other, message, stream):
    paths = [
        write(f"{n}.parquet", parquet(pa.table(t))) for n, t in [("a", {"a": [1]}), ("b", other)]
    ]
    with pytest.raises(ValueError, match=message):
        read(paths, stream=stream)
    assert len(read(paths, stream=stream, columns=["a"], types={"a": "string"})) == 2


def test_shards_encoded_with_other_classes_are_refused(tmp_path):
    for name in "ab":
        ArrowDataset({"y": [name]}).encode("y").save(tmp_path / f"{name}.arrow")
    with pytest.raises(ValueError, match=r"other classes in .*b\.arrow"):
        read(tmp_path)


def test_row_groups_are_read_one_at_a_time_in_any_process(write, monkeypatch):
    monkeypatch.chdir(write("data.parquet", FILES["data.parquet"]).parent)
    groups = read(["data.parquet"] * 2, stream=True)._source.groups
    monkeypatch.chdir("..")
    groups = pickle.loads(pickle.dumps(groups.select(["n"])))
    assert list(groups.sizes) == [5, 5, 2] * 2
    assert groups.read(5).to_pydict() == {"n": [10, 11]}


def test_a_stream_notices_that_its_file_has_changed(write):
    groups = read(write("data.parquet", FILES["data.parquet"]), stream=True)._source.groups
    write("data.parquet", parquet(TABLE.slice(1)))
    with pytest.raises(OSError, match=r"data\.parquet, row group 1"):
        groups.read(1)
