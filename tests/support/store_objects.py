"""Run in a release's checkout, this pickles its public objects, each with what it would compute next.

Usage: python store_objects.py FOLDER PREFIX... The prefix is `halfstep.`, or empty for a bare `import ops`.
"""

import copy
import importlib
import sys
from pathlib import Path

import torch
from torch import nn

OPTIMIZERS = {
    "sgd": ("FusedSGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    "dampened sgd": ("FusedSGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "max_grad_norm": 1.0}),
    "adamw": ("FusedAdamW", {"lr": 0.1}),
    "lamb": ("FusedLAMB", {"lr": 0.1}),
    "lars": ("FusedLARS", {"lr": 0.1, "weight_decay": 0.1, "trust": 0.1}),
}


def train(optimizer, scaler, steps=2):
    """Returns the weight and the loss scale."""
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(weight.sin().sum()).backward()
        scaler.step(optimizer)
    return weight.detach().clone(), scaler.loss_scale.clone()


def run(module):
    """Returns the output of a training pass, the input's gradient and the buffers."""
    x = torch.randn(4, 3, 40, 40, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    y = module(x)
    return y.detach(), torch.autograd.grad(y.sin().sum(), x), copy.deepcopy(dict(module.named_buffers()))


def optimizers(ops):
    for name, (kind, settings) in OPTIMIZERS.items():
        if hasattr(ops, kind):
            for steps in (0, 2):
                optimizer = getattr(ops, kind)([torch.arange(5.0, requires_grad=True)], **settings)
                scaler = ops.LossScaler("cpu", growth_interval=3)
                train(optimizer, scaler, steps)
                yield f"{name} after {steps}", (optimizer, scaler)


def modules(ops, resnet):
    def own_model(architecture, fused):
        layers = (ops.FusedBatchNormAct, ops.FusedMaxPool) if fused else ()
        return resnet.ResNet(architecture, 5, *layers)

    basic = resnet.Architecture((1, 1, 1, 1), bottleneck=False, stem_width=4)
    grouped = resnet.Architecture((2, 1, 0, 0), groups=4, group_width=4, stem_width=16)
    yield "FusedBatchNormAct", ops.FusedBatchNormAct(3)
    yield "FusedMaxPool", ops.FusedMaxPool()
    yield "resnet", own_model(basic, fused=False)
    yield "resnext", with_classifier(own_model(grouped, fused=True), 128)
    if not hasattr(ops, "fuse"):
        return

    import timm
    import torchvision

    yield "FusedBatchNorm2d", ops.FusedBatchNorm2d(3)

    folded = with_classifier(own_model(grouped, fused=True), 128)
    tiles = importlib.import_module("halfstep.ops.tiles").tiles_for(torch.device("cpu"))[0]
    folded.use_kernels(dict.fromkeys(["bn1", "layer1.1.conv1", "layer1.1.conv3"], tiles))
    with folded.dropping_paths(torch.ones(2, 4)):
        folded(torch.randn(4, 3, 40, 40))
    yield "folded resnext", folded

    for conv in ("auto", "fused"):
        model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1] * 4, width_per_group=16)
        model.layer2, model.layer3, model.layer4 = nn.Sequential(), nn.Sequential(), nn.Sequential()
        yield f"torchvision, {conv}", ops.fuse(with_classifier(model, 256), conv=conv)
        model = timm.models.ResNet(timm.models.resnet.Bottleneck, (1, 1, 1, 1), 5, channels=(16,) * 4)
        yield f"timm, {conv}", ops.fuse(model, conv=conv)


def with_classifier(model, channels):
    model.fc = nn.Linear(channels, 5)
    return model


def store(folder, prefix):
    ops, resnet = (importlib.import_module(prefix + name) for name in ("ops", "models.resnet"))
    folder.mkdir()
    expected = {}
    for name, (optimizer, scaler) in optimizers(ops):
        torch.save((optimizer, scaler), folder / name)
        torch.save((optimizer.state_dict(), scaler.state_dict()), folder / f"{name}.state")
        expected[name] = train(optimizer, scaler)
    for name, module in modules(ops, resnet):
        run(module.double())
        torch.save(module, folder / name)
        expected[name] = run(module)
    torch.save(expected, folder / "expected")


if __name__ == "__main__":
    for prefix in sys.argv[2:]:
        store(Path(sys.argv[1]) / f"{prefix}ops", prefix)
