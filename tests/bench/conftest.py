import pytest

from sangam.bench.trace import read_trace


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, **options):
        path = tmp_path / "trace.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, **options)

    return write_and_read
