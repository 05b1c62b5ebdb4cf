"""Every op, with drawn options and with every tensor in a drawn layout, gives its portable form's plain results."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torchvision.models import resnet as tv

from halfstep import ops
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.precision import autocast
from halfstep.ops.runtime.tolerance import STOCK_ERROR_MULTIPLE, error_floor
from tests.support.norms import NORM_CHANGES

CPU = torch.device("cpu")


def rearranged(tensor, rng, dense=False):
    """The same values with the axes in any order in memory, and perhaps with gaps or off their alignment."""
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    strides, size = [0] * tensor.ndim, 1 if dense else rng.choice([1, 1, 2])
    for axis in order:
        strides[axis] = size
        size *= tensor.shape[axis] + (0 if dense else rng.choice([0, 0, 1]))
    offset = rng.choice([0, 1])
    memory = tensor.new_full((offset + size,), torch.nan if tensor.is_floating_point() else 1)
    return memory.as_strided(tensor.shape, strides, offset).copy_(tensor.detach())


class Trial:
    """One evaluation of a case. Trials with one seed draw the same options and values, whatever their layouts."""

    def __init__(self, seed, device=CPU, *, awkward=False, exact=False):
        self.device, self.awkward, self.exact = device, awkward, exact
        self.choice, self.layouts = random.Random(seed).choice, random.Random(-seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = self.choice([torch.float16, torch.bfloat16, torch.float32])
        torch.manual_seed(seed)

    def flip(self):
        return self.choice([False, True])

    def laid_out(self, tensor, dense=False):
        return rearranged(tensor, self.layouts, dense) if self.awkward else tensor

    def placed(self, tensor, dense=False):
        tensor = tensor.double() if self.exact and tensor.is_floating_point() else tensor
        return self.laid_out(tensor.to(self.device), dense)

    def normal(self, *shape, dtype=None, dense=False):
        return self.placed(torch.randn(shape, generator=self.generator).to(dtype or self.dtype), dense)

    def uniform(self, *shape, dtype=torch.float32):
        return self.placed(torch.rand(shape, generator=self.generator).to(dtype))

    def labels(self, classes, *shape, dtype=torch.int64):
        return self.placed(torch.randint(classes, shape, generator=self.generator).to(dtype))

    def module(self, module):
        """ReLU inputs stay far from 0, where a rounding would flip a sign and hide any real error."""
        for name, layer in module.named_modules():
            if isinstance(layer, nn.BatchNorm2d) and layer.affine:
                layer.weight.data.uniform_(0.5, 1.0)
                shift = torch.where(torch.arange(layer.num_features) % 3 == 1, -16.0, 8.0)
                layer.bias.data = layer.weight.data * shift * (name != "bn1")
        for tensor in module.parameters():
            tensor.data = self.placed(tensor.data)
        for tensor in module.buffers():  # under cuDNN, torch's own BatchNorm updates a copy of one that has gaps
            tensor.data = self.placed(tensor.data, dense=self.device.type == "cuda")
        return module

    def gradient_for(self, output):
        """Sometimes expanded, as from a sum."""
        shape = [1 if self.choice(range(4)) == 0 else size for size in output.shape]
        grad = self.normal(*shape).to(output.dtype).expand_as(output)
        return grad if self.awkward else grad.contiguous()

    def both_ways(self, forward, *leaves):
        leaves = [leaf.requires_grad_() for leaf in leaves]
        with saved_tensors_hooks(torch.Tensor.detach, self.laid_out):
            outputs = forward()
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        smooth = [output for output in outputs if output.requires_grad]
        return [*outputs, *torch.autograd.grad(smooth, leaves, [self.gradient_for(output) for output in smooth])]


def softmax_cross_entropy(trial):
    shape, dim = trial.choice([((24, 40), 1), ((3, 7, 4, 5), 1), ((3, 4, 33), -1), ((9, 2, 3, 2), 0)])
    logits, rows = trial.normal(*shape), shape[:dim] + shape[dim:][1:]
    is_soft = trial.flip()
    target = trial.uniform(*shape) if is_soft else trial.labels(shape[dim], *rows)
    options = {
        "weight": trial.uniform(shape[dim]) if trial.flip() else None,
        "ignore_index": -100 if is_soft else trial.choice([None, 1]),
        "label_smoothing": trial.choice([0.0, 0.1]),
        "reduction": trial.choice(["mean", "sum", "none"]),
        "return_softmax": trial.flip(),
    }
    leaves = [logits, target] if is_soft else [logits]
    return trial.both_ways(lambda: ops.softmax_cross_entropy(logits, target, dim=dim, **options), *leaves)


def cross_entropy_with_hits(trial):
    logits, labels = trial.normal(24, 11), trial.labels(11, 24)
    options = {"label_smoothing": trial.choice([0.0, 0.1]), "ignore_index": trial.choice([None, 3])}
    return trial.both_ways(lambda: ops.cross_entropy_with_hits(logits, labels, **options), logits)


def binary_cross_entropy(trial, op=ops.binary_cross_entropy):
    logits = trial.normal(24, 11)
    target = trial.uniform(24, 11) if trial.flip() and op is ops.binary_cross_entropy else trial.labels(11, 24)
    options = {"label_smoothing": trial.choice([0.0, 0.1]), "threshold": trial.choice([None, 0.2])}
    return trial.both_ways(lambda: op(logits, target, sum_classes=trial.flip(), **options), logits)


def accuracy(trial, op=ops.accuracy):
    pixels = trial.choice([(), (3, 2)])
    logits, labels = trial.normal(24, 7, *pixels), trial.labels(7, 24, *pixels, dtype=torch.int32)
    return [op(logits, labels, topk=trial.choice([(1,), (2, 5)]), ignore_index=trial.choice([None, 3]))]


def weighted_sum(trial):
    tensors = [trial.normal(3, 5, 4, 2) for _ in range(trial.choice([1, 2, 3]))]
    weights = [trial.normal(1, dtype=torch.float32), 0.5, -2.0][: len(tensors)]
    return trial.both_ways(lambda: ops.weighted_sum(tensors, weights), *tensors, weights[0])


def normalize_images(trial):
    pixels = trial.labels(256, 3, 6, 5, 3, dtype=torch.uint8)
    values = ([120.0, 110, 100], [60.0, 50, 70], [0.25, 1, 2, 4, 5])
    mean, std, mix = (trial.laid_out(torch.tensor(each, device=trial.device)) for each in values)
    options = {"mix": mix if trial.flip() else None, "channels": trial.choice([3, 4])}
    return [ops.normalize_images(pixels, mean, std, dtype=torch.float64 if trial.exact else trial.dtype, **options)]


def resize_and_normalize(trial):
    pixels = trial.labels(256, 600, dtype=torch.uint8)
    crops = [[0, 9, 4, 1, 0], [300, 2, 13, 0, 1], [108, 5, 5, 0, 0]]
    values = (crops, [120.0, 110, 100], [60.0, 50, 70], [0.25, 1, 2, 4, 5])
    crops, mean, std, mix = (trial.laid_out(torch.tensor(each, device=trial.device)) for each in values)
    options = {"mix": mix if trial.flip() else None, "channels": trial.choice([3, 4])}
    options["dtype"] = torch.float64 if trial.exact else trial.dtype
    return [ops.resize_and_normalize(pixels, crops, trial.choice([3, 5, 8]), mean, std, max_side=13, **options)]


def max_pool(trial):
    x = trial.normal(2, trial.choice([5, 16]), 7, trial.choice([1, 6]))
    return trial.both_ways(lambda: ops.FusedMaxPool()(x, fork=trial.flip()), x)


def batch_norm(trial, kind=ops.FusedBatchNormAct):
    channels = trial.choice([5, 16, 72])
    norm = trial.module(kind(channels))
    for _ in range(2):
        change = trial.choice(list(NORM_CHANGES.values()))
        if trial.flip():
            change(norm)
    x, residual = trial.normal(4, channels, 5, 3), trial.normal(4, channels, 5, 3)
    if kind is ops.FusedBatchNorm2d:
        x = x.contiguous(memory_format=torch.channels_last)
        forward, leaves = partial(norm, x), [x]
    elif trial.flip():
        forward, leaves = partial(norm, x, fork=trial.flip()), [x]
    else:
        drop_path = trial.placed(torch.tensor([2.0, 0, 2, 2])) if trial.flip() else None
        forward, leaves = partial(norm, x, residual, drop_path, fork=trial.flip()), [x, residual]
    return [*trial.both_ways(forward, *leaves, *norm.parameters()), *norm.buffers()]


class TwoBlocks(tv.ResNet):
    """A stem, and two blocks that between them have every folded convolution."""

    def __init__(self, groups):
        super().__init__(tv.Bottleneck, [0] * 4)
        shortcut = nn.Sequential(nn.Conv2d(64, 64, 1, 2, bias=False), nn.BatchNorm2d(64))
        block = partial(tv.Bottleneck, 64, 16, groups=groups, base_width=64 // groups)
        self.layer1 = nn.Sequential(block(), block(stride=2, downsample=shortcut))
        self.avgpool = self.fc = nn.Identity()

    def _make_layer(self, *_, **__):
        return nn.Identity()


def fuse(trial):
    trial.dtype = torch.float16  # bf16's roundings reorder too many of the pool's windows
    model = ops.fuse(trial.module(TwoBlocks(groups=trial.choice([1, 4]))), conv="fused")
    images = trial.normal(4, 3, 18, 18, dtype=torch.float32)
    filters = [each for each in model.parameters() if each.ndim == 4]
    vectors = [each for each in model.parameters() if each.ndim == 1]

    def forward():
        with autocast(trial.device, torch.float32 if trial.exact else trial.dtype):
            return model(images)

    results = trial.both_ways(forward, images, *filters, *vectors)
    of_vectors = torch.cat(results[-len(vectors) :])  # as one, since some are 0 but for rounding
    return [*results[: -len(vectors)], of_vectors, torch.cat([each.flatten() for each in model.buffers()])]


def optimizer(trial, kind, **choices):
    trial.dtype = torch.float32
    weights = [trial.normal(*shape, dense=True).float() for shape in ((6, 3, 3, 2), (40, 5))]
    choices |= {"weight_decay": [0, 0.1], "max_grad_norm": [None, 2.0]}
    rule = kind(weights, lr=0.1, **{name: trial.choice(values) for name, values in choices.items()})
    scaler = ops.LossScaler(trial.device, init_scale=4.0) if trial.flip() else None
    for _ in range(3):
        for weight in weights:
            weight.grad = trial.gradient_for(weight)
        if scaler:
            scaler.step(rule)
        else:
            rule.step()
    return weights + [value for weight in weights for value in rule.state[weight].values()]


CASES = {
    "softmax_cross_entropy": softmax_cross_entropy,
    "cross_entropy_with_hits": cross_entropy_with_hits,
    "binary_cross_entropy": binary_cross_entropy,
    "binary_cross_entropy_with_hits": partial(binary_cross_entropy, op=ops.binary_cross_entropy_with_hits),
    "accuracy": accuracy,
    "count_hits": partial(accuracy, op=ops.count_hits),
    "weighted_sum": weighted_sum,
    "normalize_images": normalize_images,
    "resize_and_normalize": resize_and_normalize,
    "FusedMaxPool": max_pool,
    "FusedBatchNormAct": batch_norm,
    "FusedBatchNorm2d": partial(batch_norm, kind=ops.FusedBatchNorm2d),
    "fuse": fuse,
    "FusedSGD": partial(
        optimizer, kind=ops.FusedSGD, momentum=[0, 0.9], dampening=[0, 0.5], decoupled_weight_decay=[False, True]
    ),
    "FusedAdamW": partial(optimizer, kind=ops.FusedAdamW, betas=[(0.9, 0.999), (0.5, 0.8)]),
    "FusedLAMB": partial(optimizer, kind=ops.FusedLAMB, betas=[(0.9, 0.999), (0.5, 0.8)]),
    "FusedLARS": partial(optimizer, kind=ops.FusedLARS, trust=[0.001, 0.1]),
}


def test_every_op_has_a_case():
    assert set(ops.__all__) - set(CASES) == {"LossScaler", "fusion_report", "unfuse"}


def assert_forms_agree(case, seed, device):
    trial = Trial(seed, device, awkward=True)
    ours, floor = case(trial), error_floor(trial.dtype, backend_of("any", device))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        portable, exact = case(Trial(seed)), case(Trial(seed, exact=True))
    for place, (mine, plain, wide) in enumerate(zip(ours, portable, exact, strict=True)):
        assert (mine.shape, mine.dtype) == (plain.shape, plain.dtype), (seed, place)
        mine, plain, wide = (each.detach().cpu().double() for each in (mine, plain, wide))
        allowed = STOCK_ERROR_MULTIPLE * (plain - wide).norm() + floor * wide.norm()
        assert (mine - wide).norm() <= allowed, (seed, place)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "seeds", [range(1, 3), pytest.param(range(5, 21), marks=pytest.mark.sweep)], ids=["few", "many"]
)
def test_an_op_gives_its_portable_forms_results(device, name, seeds):
    for seed in seeds[:: 8 if name == "fuse" else 1]:
        assert_forms_agree(CASES[name], seed, device)


@pytest.mark.sweep
def test_offloading_activations_changes_no_compiled_gradient(device):
    """Pinned copies come back contiguous, also to a compiled backward that was traced on channels-last ones."""
    torch.compiler.reset()
    torch.manual_seed(0)
    block = ops.fuse(TwoBlocks(groups=4).layer1[1], conv="fused").to(device)
    block.compile(backend="aot_eager", fullgraph=True)
    x = torch.randn(4, 64, 6, 6).to(device, torch.float16, memory_format=torch.channels_last).requires_grad_()

    def gradients():
        with autocast(device, torch.float16):
            y = block(x)
        return torch.autograd.grad(y.float().square().sum(), [x, *block.parameters()])

    expected = gradients()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        found = gradients()
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).float().norm() <= 2**-8 * theirs.float().norm()
