import functools
import gc
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from halfstep.engine.config import cli
from halfstep.models.resnet import ARCHITECTURES
from tests.support import interpreter, simulated_gpu
from tests.support.bottlenecks import SMALL_RESNEXT
from tests.support.runs import SMALL_RESNET, small_resnet_site, tiny_run, write_class_folders
from tests.support.simulated_gpu import shortcuts

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

interpreter.load_kernels()


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
            if real := item.get_closest_marker("real_gpu"):
                item.add_marker(pytest.mark.skipif(simulated_gpu.IS_ACTIVE, reason=f"needs {real.args[0]}"))
        elif (sample := item.get_closest_marker("sample")) and not re.search(sample.args[0], item.callspec.id):
            item.add_marker(pytest.mark.sweep)
    gc.freeze()  # so that each audit's gc.collect() does not scan all of torch
    gc.set_threshold(50_000)  # Hydra and Triton's interpreter make many short-lived objects


@pytest.fixture
def tmp_path(tmp_path, request):
    """Emptied once its test has passed, since the suite writes over 15 GB of checkpoints.

    pytest's own retention policy would give the folder's name to the next test, and caches go by path.
    """
    failures = request.session.testsfailed
    yield tmp_path
    if request.session.testsfailed == failures:
        shutil.rmtree(tmp_path, ignore_errors=True)
        tmp_path.mkdir(exist_ok=True)


@pytest.fixture(params=["portable", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test once for each backend of the ops, and returns the device to put its tensors on."""
    if request.param == "interpreter":
        request.getfixturevalue("interpreted")
    return torch.device("cuda" if request.param == "gpu" else "cpu")


@pytest.fixture(autouse=True)
def _quick_networks_on_the_simulated_card(request, monkeypatch):
    path = request.node.path
    is_of_one_op = path.parent.name == "ops" and path.stem not in ("test_bottleneck", "test_forms_agree", "test_fusion")
    if simulated_gpu.IS_ACTIVE and not is_of_one_op:
        shortcuts.use_coarse_tiles(monkeypatch.setattr)
        shortcuts.time_once(monkeypatch.setattr)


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


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    os.environ["HALFSTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("COLUMNS", None)  # xdist's workers inherit readline's, and compare would fit its table to that
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


@pytest.fixture(scope="session", autouse=True)
def _compose_each_config_once():
    """Hydra takes longer to compose a config than most tests take to use it. Each caller still gets its own copy."""
    compose = functools.cache(cli.compose)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cli, "compose", lambda name, overrides: compose(name, tuple(overrides)))
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A tiny dataset of class folders: 48 training and 13 validation images in 3 classes."""
    return write_class_folders(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def root(photos, tmp_path):
    """A copy of `photos` to change."""
    return shutil.copytree(photos, tmp_path / "photos")


@pytest.fixture
def folder(tmp_path):
    """Where `tiny` writes."""
    return tmp_path / "run"


@pytest.fixture
def small_resnet(monkeypatch):
    """Replaces `model=resnet18` with a tiny ResNet that runs quickly in Triton's interpreter."""
    monkeypatch.setitem(ARCHITECTURES, "resnet18", SMALL_RESNET)


@pytest.fixture
def small_resnet_everywhere(small_resnet, monkeypatch, tmp_path_factory):
    """The same in the processes that a test starts."""
    monkeypatch.setenv("PYTHONPATH", small_resnet_site(tmp_path_factory.mktemp("site")))


@pytest.fixture
def small_resnext(monkeypatch):
    """A tiny network with bottlenecks and groups, still under the name `resnet18`."""
    monkeypatch.setitem(ARCHITECTURES, "resnet18", SMALL_RESNEXT)


@pytest.fixture
def tiny(photos, tmp_path):
    """Overrides for a run of 2 epochs of 4 steps, which takes a second or two."""
    return tiny_run(photos, tmp_path / "run")
