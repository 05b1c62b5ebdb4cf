import pytest

from halfstep.data.readers import open_index
from halfstep.data.readers.settings import KEYS, Reading
from tests.support.layouts import write


@pytest.fixture
def index_of(tmp_path):
    """Adds files to the dataset in `tmp_path / "set"`, and opens it. Options may be settings such as `label_column`."""

    def index_of(files, **options):
        others = {key: value for key, value in options.items() if key not in KEYS}
        return open_index(write(tmp_path / "set", files), Reading.of(options), cache=tmp_path / "cache", **others)

    return index_of
