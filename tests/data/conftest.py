import pytest

from halfstep.data.readers import open_index
from tests.support.layouts import write


@pytest.fixture
def index_of(tmp_path):
    """Adds files to the dataset in `tmp_path / "set"`, and opens it."""

    def index_of(files, **options):
        return open_index(write(tmp_path / "set", files), cache=tmp_path / "cache", **options)

    return index_of
