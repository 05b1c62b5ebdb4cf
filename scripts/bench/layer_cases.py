"""The layers that `halfstep bench ops` times, at the shapes of a network's first stage."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from halfstep import ops
from halfstep.data.augment.crops import MEAN, STD
from halfstep.data.crop_buffer import CropBuffer, max_side
from halfstep.engine.train_step.convs import units_of
from halfstep.models import build_model
from halfstep.ops import reference
from halfstep.ops.conv.autotune.units import Unit, forward_and_backward
from halfstep.ops.conv.conv_norm import has_kernels
from halfstep.ops.tiles import tiles_for
from halfstep.scripts.bench.op_cases import COMPILED, OURS, STOCK, Case
from halfstep.scripts.bench.timing import Contender, Step
from halfstep.scripts.bench.workload import Workload

UNFOLDED = "ops.conv=reference"
IMAGE_SIZE = 224
CROP_SIDE = 280  # the mean crop of a 500×375 photo has about this area


def input_case(images: int, dtype: torch.dtype, device: torch.device) -> Case:
    def contender(normalize: Callable[..., Tensor]) -> Step:
        pixels = torch.randint(256, (images, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=torch.uint8, device=device)
        return partial(normalize, pixels, *(255 * torch.tensor(values, device=device) for values in (MEAN, STD)))

    def stock(*arguments: Tensor) -> Tensor:
        return reference.normalize_images(*arguments).to(dtype)

    return Case(
        "input",
        f"uint8 pixels to the network's input, {images} images of {IMAGE_SIZE} px",
        {
            OURS: lambda: contender(partial(ops.normalize_images, dtype=dtype)),
            STOCK: lambda: contender(stock),
            COMPILED: lambda: contender(torch.compile(stock, dynamic=False)),
        },
    )


def resize_case(images: int, dtype: torch.dtype, device: torch.device) -> Case:
    def contender(resize: Callable[..., Tensor]) -> Step:
        crops = Workload("resnet50", "fp16", images, IMAGE_SIZE).crops(device, CROP_SIDE).pixels
        assert isinstance(crops, CropBuffer)
        constants = (255 * torch.tensor(values, device=device) for values in (MEAN, STD))
        return partial(resize, crops.pixels, crops.table, IMAGE_SIZE, *constants)

    def stock(pixels: Tensor, crops: Tensor, size: int, *constants: Tensor) -> Tensor:
        return reference.normalize_images(reference.resize_crops(pixels, crops, size), *constants).to(dtype)

    ours = partial(ops.resize_and_normalize, max_side=max_side(IMAGE_SIZE), dtype=dtype)
    return Case(
        "input",
        f"uint8 crops to the network's input, {images} of {CROP_SIDE} px resized to {IMAGE_SIZE}",
        {OURS: lambda: contender(ours), STOCK: lambda: contender(stock)},
    )


def norm_case(images: int, dtype: torch.dtype, device: torch.device) -> Case:
    inputs = partial(_noise, [(images, 256, 56, 56)] * 2, dtype, device)
    layers = _layers(partial(ops.FusedBatchNormAct, 256), partial(reference.BatchNormAct, 256), inputs, device)
    return Case("norm", f"BatchNorm, add and ReLU, forward and backward, {images}×256×56×56", layers)


def pool_case(images: int, dtype: torch.dtype, device: torch.device) -> Case:
    inputs = partial(_noise, [(images, 64, 112, 112)], dtype, device)
    layers = _layers(ops.FusedMaxPool, reference.MaxPool, inputs, device)
    return Case("pool", f"Max pool, forward and backward, {images}×64×112×112", layers)


def conv_cases(images: int, dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    """With the default tiles. `halfstep bench conv` has every shape, and tries the others."""
    model = build_model("resnext50_32x4d", 1, norm=ops.FusedBatchNormAct)
    units = units_of(model, IMAGE_SIZE)
    names = ["layer1.1.conv3", "layer1.0.downsample.0"]
    if has_kernels(torch.empty(0, dtype=dtype, device=device)):  # the others have no portable form
        names = ["conv1", "bn1", "layer1.1.conv1", "layer1.1.conv2", *names]
    model.to(device)
    for name in names:
        yield _conv_case(units[name], images, dtype, device)


def _conv_case(unit: Unit, images: int, dtype: torch.dtype, device: torch.device) -> Case:
    inputs = partial(unit.random_inputs, images, dtype)

    def stock(compiled: bool) -> Step:
        twin = unit.copy(reference.BatchNormAct)
        forward = torch.compile(twin.by_layers, dynamic=False) if compiled else twin.by_layers
        return forward_and_backward(forward, inputs(), twin.weights, constant_inputs=unit.shape.kind == "first")

    # The fused conv1 runs the add and ReLU of conv3's backward, so only the two timings together compare fairly.
    moved = {"conv1": " (ours with a ReLU's backward)", "conv3": " (ours without the ReLU's backward)"}
    return Case(
        "conv",
        f"{unit.shape} and norm, forward and backward, {images} images{moved.get(unit.shape.kind, '')}",
        {
            OURS: lambda: unit.work(tiles_for(device)[0], inputs()),
            UNFOLDED: lambda: unit.work(None, inputs()),
            STOCK: partial(stock, compiled=False),
            COMPILED: partial(stock, compiled=True),
        },
    )


def _layers(
    ours: Callable[[], nn.Module], stock: Callable[[], nn.Module], inputs: Callable[[], list[Tensor]], on: torch.device
) -> dict[str, Contender]:
    def contender(make_layer: Callable[[], nn.Module], compiled: bool = False) -> Step:
        layer = make_layer().to(on)
        forward = torch.compile(layer, dynamic=False) if compiled else layer
        return forward_and_backward(lambda leaves: forward(*leaves, fork=True), inputs(), list(layer.parameters()))

    return {OURS: partial(contender, ours), STOCK: partial(contender, stock), COMPILED: partial(contender, stock, True)}


def _noise(shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    torch.manual_seed(0)
    return [torch.randn(shape, device=device).to(dtype, memory_format=torch.channels_last) for shape in shapes]
