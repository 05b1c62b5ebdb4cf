"""Exports a model to safetensors or ONNX, and runs the export in the program that it is for."""

import copy
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from halfstep.models import timm_models
from halfstep.models.resnet import Architecture, ResNet, architecture_named

ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
ONNX_OPSET = 18

Forward = Callable[[Tensor], Tensor]


def to_safetensors(model: nn.Module, metadata: dict[str, str]) -> bytes:
    # Copies, since the format refuses tensors that layers share.
    state = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in model.state_dict().items()}
    return safetensors.torch.save(state, {"format": "pt", **metadata})


def metadata_of(path: Path) -> dict[str, str]:
    if path.suffix == ".onnx":
        import onnx

        return {entry.key: entry.value for entry in onnx.load(path, load_external_data=False).metadata_props}
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata() or {}


def torchvision_model(architecture: Architecture, num_classes: int) -> nn.Module:
    from torchvision.models import resnet  # its ResNet class also builds variants that have no factory function

    block = resnet.Bottleneck if architecture.bottleneck else resnet.BasicBlock
    widths = {"groups": architecture.groups, "width_per_group": architecture.group_width}
    model = resnet.ResNet(block, architecture.depths, num_classes, **widths)
    if architecture.small_stem:
        model.conv1 = nn.Conv2d(3, architecture.stem_width, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    return model


def reloaded(exported: bytes, architecture: str, num_classes: int, size: int) -> tuple[str, Forward]:
    """The name of a library that has this architecture, and its model with the exported weights."""
    if timm_models.is_timm(architecture):
        library, model = "timm", timm_models.build(architecture, num_classes, size)
    elif (ours := architecture_named(architecture)).padded_shortcuts:
        library, model = "halfstep", ResNet(ours, num_classes)
    else:
        library, model = "torchvision", torchvision_model(ours, num_classes)
    state = safetensors.torch.load(exported)
    model.load_state_dict(state, strict=True)
    return library, model.eval()


def to_onnx(model: nn.Module, size: int, metadata: dict[str, str]) -> bytes:
    """From `images`, normalised fp32 of shape (batch, 3, size, size), to `logits`."""
    # OpenCV's importer lacks the ops that channels-last weights and the pooling for gradients are traced to.
    model = copy.deepcopy(model).to(memory_format=torch.contiguous_format).requires_grad_(False)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter warns of its own internals
        program = torch.onnx.export(
            model,
            (torch.zeros(2, 3, size, size),),  # a batch of 1 would be taken for a constant
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            opset_version=ONNX_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exported
    program.model.metadata_props.update(metadata)
    return program.model_proto.SerializeToString()


def in_onnxruntime(exported: bytes) -> Forward:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # its own default ignores a container's limits
    session = onnxruntime.InferenceSession(exported, options, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(["logits"], {"images": images.numpy()})[0])
