"""Objects that earlier releases pickled still open and compute the same, and their docs' examples still run."""

import inspect
import io
import re
import subprocess
import tarfile
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from halfstep import ops
from tests.support import store_objects
from tests.support.bottlenecks import small_network
from tests.support.runs import ROOT, finish, start

FIRST, SECOND = "9e5a3db", "1c7894b"
OBJECT_COUNTS = {FIRST: 8, SECOND: 20}


def git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.skip("needs the project's history")
    return done.stdout


@pytest.mark.sweep
@pytest.mark.parametrize("release", OBJECT_COUNTS)
def test_a_releases_pickles_and_state_dicts_compute_what_they_would_have(release, tmp_path):
    checkout = tmp_path / "site" / "halfstep"
    with tarfile.open(fileobj=io.BytesIO(git("archive", release))) as files:
        files.extractall(checkout, filter="data")
    # The first release's pickles name `ops.sgd` after a bare import. The second's name `halfstep.ops.sgd` either way.
    prefixes = ["halfstep.", ""] if release == FIRST else [""]
    finish(start(store_objects.__file__, tmp_path, *prefixes, env={"PYTHONPATH": f"{checkout.parent}:{checkout}"}))

    for prefix in prefixes:
        folder = tmp_path / f"{prefix}ops"
        expected = torch.load(folder / "expected")
        assert len(expected) == OBJECT_COUNTS[release]
        for name, results in expected.items():
            loaded = torch.load(folder / name, weights_only=False)
            if isinstance(loaded, torch.nn.Module):
                torch.testing.assert_close({name: store_objects.run(loaded)}, {name: results}, rtol=1e-9, atol=1e-10)
            else:
                for optimizer, scaler in (from_state_dicts(folder, name, like=loaded[0]), loaded):
                    torch.testing.assert_close({name: store_objects.train(optimizer, scaler)}, {name: results})


def from_state_dicts(folder, name, like):
    kind, settings = store_objects.OPTIMIZERS[name.partition(" after")[0]]
    weight = like.param_groups[0]["params"][0].detach().clone().requires_grad_()
    parts = getattr(ops, kind)([weight], **settings), ops.LossScaler("cpu")
    for part, state in zip(parts, torch.load(folder / f"{name}.state"), strict=True):
        part.load_state_dict(state)
    return parts


# The pages that show the ops in Python, and their number of code blocks. Neither release's README has any.
PAGES = [
    (FIRST, "loss.md", 4),
    (FIRST, "norm.md", 3),
    (FIRST, "optimizer.md", 4),
    (SECOND, "ops.md", 7),
    pytest.param(SECOND, "fuse.md", 1, marks=pytest.mark.sweep),
    (None, "reference/ops.md", 7),
]


@pytest.mark.parametrize(("release", "page", "count"), PAGES)
def test_the_examples_in_the_docs_run(release, page, count, monkeypatch):
    """They run on the CPU, where a graph's capture is an ordinary step."""
    text = git("show", f"{release}:docs/{page}").decode() if release else (ROOT / "docs" / page).read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert len(blocks) == count
    monkeypatch.setattr(torch.cuda, "graph", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for block in blocks:
        if block.partition("(")[0] in ops.__all__:
            assert_signatures_hold(block)
            continue
        names = names_for_an_example()
        exec(block.replace('("cuda"', '("cpu"'), names)
        assert all(value.isfinite().all() for value in names.values() if isinstance(value, torch.Tensor)), block
        has_stepped = any(entry["momentum_buffer"].any() for entry in names["optimizer"].state.values())
        assert has_stepped == ("scaler.step(" in block), block


def assert_signatures_hold(block):
    """Each op still takes the parameters that the block shows, in the same way and with the same defaults."""
    for line in re.split(r"\n(?=\w)", block):
        name, shown = re.match(r"(\w+)\((.*?)\)\s*(#.*)?$", line, re.DOTALL).group(1, 2)
        function = eval(f"(lambda {shown.removesuffix(', ...')}: None)")
        documented = list(inspect.signature(function).parameters.values())
        actual = list(inspect.signature(getattr(ops, name)).parameters.values())
        assert [each.replace(annotation=each.empty) for each in actual[: len(documented)]] == documented, name


def names_for_an_example():
    """What the examples take as given."""
    model = small_network(fused=False)
    images, labels = torch.randn(4, 3, 16, 16), torch.arange(4)
    optimizer = ops.FusedSGD(model.parameters(), lr=0.1, momentum=0.9)
    factors = torch.ones(len(model.blocks()) - 1, 4)
    return {
        "torch": torch,
        "ops": ops,
        "device": "cpu",
        "model": model,
        "images": images,
        "loader": [(images, labels)] * 16,  # enough for the default scale to come down into fp16's range
        "optimizer": optimizer,
        "scaler": ops.LossScaler("cpu"),
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "compute_loss": lambda: model(images).square().mean(),
        "graph": SimpleNamespace(replay=lambda: None),
        "steps": 2,
        "logits": torch.randn(4, 10),
        "target": labels,
        "channels": 3,
        "norm": ops.FusedBatchNormAct(3),
        "x": images,
        "residual": images.flip(0),
        "keep": factors,
        "factors": factors,
        "pixels": torch.randint(256, (4, 8, 8, 3), dtype=torch.uint8),
        "mean": torch.full((3,), 120.0),
        "std": torch.full((3,), 60.0),
        "average": torch.zeros(3),
        "value": torch.ones(3),
        "decay": 0.9,
    }
