import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import interpreter

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

interpreter.load_kernels()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["portable", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test once for each form of the ops, and gives the device to put its tensors on."""
    if request.param == "interpreter":
        request.getfixturevalue("interpreted")
    return torch.device("cuda" if request.param == "gpu" else "cpu")


@pytest.fixture
def interpreted(monkeypatch):
    """Makes the ops run their real kernels on CPU tensors."""
    if not interpreter.AVAILABLE:
        pytest.skip("this process compiles kernels for its GPU; hide it with CUDA_VISIBLE_DEVICES= to interpret them")
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session")
def test_data():
    if "HALFSTEP_TEST_DATA" not in os.environ:
        pytest.skip("HALFSTEP_TEST_DATA is not set")
    return Path(os.environ["HALFSTEP_TEST_DATA"]).resolve()
