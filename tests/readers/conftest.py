import pytest


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes under a name, with no change to line ends, and gives the path."""

    def write(name, contents):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return write
