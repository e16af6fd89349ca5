"""Against a real server on loopback. Endpoint, region and keys are given, never looked up."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs

from agnoload.readers.read import read

KEY, SECRET, REGION = "dummy-key", "dummy-secret", "us-east-1"


@pytest.fixture(scope="module")
def endpoint():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        yield "{}:{}".format(*server.get_host_and_port())
        server.stop()


@pytest.fixture(scope="module")
def s3(endpoint):
    s3 = fs.S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        region=REGION,
        scheme="http",
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )
    s3.create_dir("bucket")
    for part in range(2):
        table = pa.table({"n": range(4 * part, 4 * part + 4)})
        pq.write_table(table, f"bucket/train/{part}.parquet", row_group_size=2, filesystem=s3)
    with s3.open_output_stream("bucket/small.csv.gz") as file:
        file.write(b"n\n7\n")
    return s3


def url(endpoint, path):
    return f"s3://{KEY}:{SECRET}@{path}?scheme=http&region={REGION}&endpoint_override={endpoint}"


@pytest.mark.parametrize("path", ["bucket/train", "s3://bucket/train/", "s3://bucket/*/?.parquet"])
def test_folders_and_globs(s3, path):
    assert read(path, filesystem=s3).table["n"].to_pylist() == list(range(8))


def test_a_url_carries_its_own_settings(s3, endpoint):
    assert read(url(endpoint, "bucket/small.csv.gz")).table.to_pydict() == {"n": [7]}
    assert len(read(url(endpoint, "bucket/train/*.parquet"))) == 8


def test_a_stream_fetches_row_groups(s3):
    groups = read("bucket/train", filesystem=s3, stream=True)._source.groups
    assert groups.read(3).to_pydict() == {"n": [6, 7]}


def test_an_error_names_the_object_and_not_the_keys(s3, endpoint):
    with pytest.raises(FileNotFoundError, match=r"s3://bucket/absent\.csv") as caught:
        read(url(endpoint, "bucket/absent.csv"))
    assert SECRET not in str(caught.value)
