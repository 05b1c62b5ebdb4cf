"""`data.resize_on` in whole runs. tests/on_cuda has them on a card."""

import pytest
import torch
from torchvision.datasets import ImageFolder

from halfstep import engine
from halfstep.data.augment.crops import STD
from halfstep.engine.config.cli import load_config
from halfstep.engine.loading.datasets import open_dataset
from halfstep.engine.loading.resizing import describe_resizing, with_resizing
from halfstep.engine.reporting.records import Records
from tests.support.runs import checkpoint_of, train

pytestmark = pytest.mark.usefixtures("small_resnet")

OBSTACLES = [
    "augment.policy=rand",
    "augment.erasing=0.1",
    "augment.color_jitter=0.1",
    "augment.hue=0.1",
    "augment.interpolation=random",
    "data.fit=pad",
]


def header_line(overrides, device):
    config, device = load_config(overrides), torch.device(device)
    source = with_resizing(open_dataset(config.data, config.augment, pinned=False).train, config, device)
    return describe_resizing(source, config, device)


@pytest.mark.parametrize(
    ("settings", "device", "line"),
    [
        (["recipe=sprint"], "cuda", "on the device"),
        (["augment.cutmix=1", "augment.vflip=0.5", "data.fit=squash"], "cuda", "on the device"),
        (["data.resize_on=host"], "cuda", "on the host"),
        ([], "cpu", "on the host"),
        *(([setting], "cuda", f"on the host, because of {setting}") for setting in [*OBSTACLES, "ops.input=reference"]),
    ],
)
def test_auto_takes_a_gpu_where_the_settings_allow(tiny, settings, device, line):
    assert header_line([*tiny, *settings], device) == line


def test_asking_for_the_device_where_it_cannot_be_used_names_the_cause(tiny, photos):
    with pytest.raises(engine.UserError, match=r"does not go with augment\.policy=rand"):
        train(*tiny, "data.resize_on=device", "augment.policy=rand")
    settings = [each for each in tiny if not each.startswith(("data=", "data.root"))]
    sets = {f"{split}_set": ImageFolder(photos / split) for split in ("train", "val")}
    with pytest.raises(engine.UserError, match="does not go with a Dataset of your own"):
        engine.train([*settings, "data.resize_on=device"], **sets)


@pytest.mark.parametrize("ops", ["fused", "reference"])
def test_the_model_and_tensorboard_see_what_they_would_from_the_host(tiny, tmp_path, ops, capsys, monkeypatch):
    inputs, pictures = [], []

    class Watch(engine.Callback):
        def on_start(self, run):
            run.model.register_forward_pre_hook(lambda model, args: inputs.append(args[0]) if model.training else None)

    monkeypatch.setattr(Records, "on_first_batch", lambda _self, _run, images: pictures.append(images.float()))
    seen = []
    for where in ("host", "device"):
        settings = [f"ops={ops}", f"data.resize_on={where}", "augment.cutmix=1", "train.max_steps=1"]
        engine.train([*tiny, *settings, f"run.dir='{tmp_path / where}'"], callbacks=[Watch()])
        assert f"resize on the {where}\n" in capsys.readouterr().out
        seen.append(inputs[0] * 255 * torch.tensor(STD)[:, None, None])
        inputs.clear()
    assert 0 < (seen[0] - seen[1]).abs().max() < 1.5  # grey levels
    assert (pictures[0] - pictures[1]).abs().mean() < 0.5


def test_a_resume_in_mid_epoch_is_exact_and_auto_keeps_the_runs_choice(tiny, folder, tmp_path):
    settings = [*tiny, "data.image_size=32", "data.start_size=24", "data.rise_epochs=[1,1]", "train.accumulate=2"]
    train(*settings, "data.resize_on=device", f"run.dir='{tmp_path}/whole'")
    train(*settings, "data.resize_on=device", "train.max_steps=3")
    resumed = train(*settings, "data.workers=1")
    assert [setup["data.resize_on"] for setup in resumed["setups"]] == ["device"]
    torch.testing.assert_close(*(checkpoint_of(run)["model"] for run in (folder, tmp_path / "whole")), rtol=0, atol=0)
