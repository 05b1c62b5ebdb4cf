"""Downloads from a mock of the Hugging Face hub, on loopback."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from halfstep import engine
from halfstep.engine.weights import open_weights
from halfstep.models import ARCHITECTURES
from tests.support.runs import checkpoint_of
from tests.support.weights import random_state, saved

pytestmark = pytest.mark.usefixtures("small_resnet")

SOURCE = "hf:owner/name"
RESNET18 = ARCHITECTURES["resnet18"]


class Hub(http.server.ThreadingHTTPServer):
    """One repository. `main` moves to the next of its `commits`, if there is one, after `moves_after` requests."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.requests, self.moves_after, self.refused = [], 0, 0, None


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        hub = self.server
        revision, _, file = urllib.parse.urlparse(self.path).path.partition("/resolve/")[2].partition("/")
        if not file:
            self.send_error(404)
            return b""
        main = len(hub.commits) - 1 if hub.requests >= hub.moves_after else 0
        number = main if revision == "main" else int(revision)
        hub.requests += 1
        content = hub.commits[number].get(file)
        if content and revision == "main" and file != hub.refused:  # as the hub does
            self.send_response(307)
            self.send_header("Location", self.path.replace("/main/", f"/{number:040}/"))
            self.end_headers()
            return b""
        self.send_response(403 if file == hub.refused else 200 if content else 404)
        self.send_header("X-Repo-Commit", f"{number:040}")
        if content:
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        else:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", len(content or b""))
        self.end_headers()
        return content or b""

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def commit(seed, classes, **config):
    files = {"model.safetensors": save(random_state(seed=seed))}
    if classes:
        files["config.json"] = json.dumps({"architecture": "resnet18", "label_names": classes, **config}).encode()
    return files


def seed_of(state):
    return next(seed for seed in (1, 2) if torch.equal(state["conv1.weight"], random_state(seed=seed)["conv1.weight"]))


@pytest.mark.parametrize("moves_after", [1, 3, 4])
@pytest.mark.parametrize("first", [["a", "b", "c"], None])
def test_a_commit_during_a_download_does_not_part_weights_from_their_classes(hub, first, moves_after):
    classes = {1: first, 2: ["c", "a", "b"]}
    hub.commits, hub.moves_after = [commit(*each) for each in classes.items()], moves_after
    weights = open_weights(SOURCE)
    assert weights.classes == classes[seed_of(weights.state)]


def test_fine_tuning_takes_weights_and_preprocessing_from_one_commit(hub, tiny, folder):
    stating = [{"input_size": [3, 24, 24], "mean": [mean] * 3} for mean in (0.1, 0.2)]
    hub.commits = [commit(seed, ["a", "b", "c"], pretrained_cfg=stating[seed - 1]) for seed in (1, 2)]
    hub.moves_after = 1
    engine.train([*tiny, f"model.weights={SOURCE}", "model.freeze_backbone=true", "train.max_steps=1"])
    run = checkpoint_of(folder)
    assert (seed_of(run["model"]), run["config"]["data"]["mean"]) == (1, [0.1] * 3)


@pytest.mark.parametrize("classes", [["a", "b", "c"], None])
@pytest.mark.parametrize("is_bin", [False, True])
def test_cached_weights_open_offline_and_when_the_hub_refuses(hub, tmp_path, monkeypatch, classes, is_bin):
    files = commit(1, classes)
    if is_bin:
        saved(random_state(), tmp_path / "weights")
        files["pytorch_model.bin"] = (tmp_path / "weights").read_bytes()
        del files["model.safetensors"]
    hub.commits = [files]
    open_weights(SOURCE)
    hub.refused = "config.json"
    assert open_weights(SOURCE).classes == classes

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for mark in (tmp_path / "hub").glob("*/.no_exist/*/*"):  # `hf download` leaves none
        mark.unlink()
    weights = open_weights(SOURCE)
    assert (seed_of(weights.state), weights.classes) == (1, classes)


def test_a_config_that_fails_to_download_is_not_taken_for_absent(hub, monkeypatch):
    hub.commits, hub.refused = [commit(1, ["a", "b", "c"])], "config.json"
    with pytest.raises(engine.UserError, match="cannot download"):
        open_weights(SOURCE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(engine.UserError, match="HF_HUB_OFFLINE is set, and its weights are not in the cache"):
        open_weights(SOURCE)


@pytest.mark.sweep
@pytest.mark.parametrize("labels", [["red", "blue", "green"], None])
@torch.no_grad()
def test_a_timm_model_that_transformers_saved_gives_its_logits(hub, tmp_path, monkeypatch, labels):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setitem(ARCHITECTURES, "resnet18", RESNET18)
    naming = {"id2label": dict(enumerate(labels))} if labels else {"num_labels": 3}
    theirs = transformers.TimmWrapperForImageClassification(
        transformers.TimmWrapperConfig(architecture="resnet18", **naming)
    )
    theirs.eval().save_pretrained(tmp_path / "saved")
    hub.commits = [{path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()}]
    weights, images = open_weights(SOURCE), torch.randn(2, 3, 32, 32)
    assert weights.classes == labels
    torch.testing.assert_close(weights.build_model()(images), theirs(images).logits)
