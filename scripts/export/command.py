"""Converts the weights, checks the logits of the result, and writes it with its config."""

import argparse
import importlib.util
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from halfstep.engine.runtime.errors import UserError, file_errors
from halfstep.engine.runtime.files import atomic_write, to_json, write_text
from halfstep.engine.runtime.text import printable
from halfstep.engine.weights import Preprocessing
from halfstep.engine.weights.description import to_timm_config
from halfstep.engine.weights.files import METADATA_KEY, config_beside
from halfstep.models import export
from halfstep.scripts.chosen_weights import open_chosen_weights

BATCH_SIZES = (1, 3)  # neither is the size that ONNX is traced at
TOLERANCE = 1e-4  # of the largest logit. Folding BatchNorm into the convolutions costs about 1e-6.


def run_export(options: argparse.Namespace, output: Path, path: Path) -> int:
    """`output` is what the user named, which may be a folder, and `path` is the model's file."""
    config_path = path.with_name("config.json") if path.stem == "model" else path.with_suffix(".json")
    is_onnx = path.suffix == ".onnx"
    missing = [name for name in export.ONNX_PACKAGES if not importlib.util.find_spec(name)]
    if is_onnx and missing:
        raise UserError(f"ONNX export needs the onnx extra. Install it with: pip install {' '.join(missing)}")
    weights, preprocessing = open_chosen_weights(options)
    config = to_timm_config(weights.architecture, weights.num_classes, weights.presumed_classes, preprocessing)
    config_text = to_json(config, indent=2)
    earlier_config = _earlier_config(config_path)
    keeps_config = earlier_config == json.loads(config_text)  # written by an export in the other format
    _check_free([path] if keeps_config else [path, config_path], output, weights.path, force=options.force)
    other = path.with_suffix(".safetensors" if is_onnx else ".onnx")
    if earlier_config and not keeps_config and other.exists():
        raise UserError(
            f"{config_path} also describes {other}, and would no longer fit it. Remove that file, or choose "
            "another --output."
        )

    model, metadata = weights.build_model(), {METADATA_KEY: json.dumps(config)}
    if is_onnx:
        try:
            exported = export.to_onnx(model, preprocessing.size, metadata)
        except torch.onnx.OnnxExporterError as failure:
            cause = str(failure.__cause__ or failure).strip().partition("\n")[0]
            raise UserError(f"torch cannot export {weights.architecture} to ONNX: {cause}") from failure
        consumer, forward = "onnxruntime", export.in_onnxruntime(exported)
    else:
        exported = export.to_safetensors(model, metadata)
        consumer, forward = export.reloaded(exported, weights.architecture, weights.num_classes, preprocessing.size)
    error = _largest_error(model, forward, preprocessing)
    if not error <= TOLERANCE:
        raise UserError(
            f"in {consumer}, the export's logits are off by {error:.1e} of the largest, and {TOLERANCE:.0e} is "
            "allowed. Nothing was written."
        )

    with file_errors("create", path.parent, "Choose another --output."):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(exported)
    if not keeps_config:
        write_text(config_path, config_text)
    print(f"{weights.source}: {weights.architecture}, {weights.num_classes:,} classes, {preprocessing}")
    print(f"checked in {consumer}: the logits differ from the model's by {error:.1e} of the largest")
    print(printable(f"wrote {path} ({len(exported) / 1e6:.1f} MB) and {config_path}"))
    return 0


def _earlier_config(path: Path) -> Any:
    """The config in an earlier export's JSON or model file. None for any other file."""
    with suppress(Exception):  # each format's reader raises its own kind
        config = json.loads(path.read_bytes() if path.suffix == ".json" else export.metadata_of(path)[METADATA_KEY])
        if {"architecture", "resize", "pretrained_cfg"} <= config.keys():
            return config
    return None


def _check_free(outputs: list[Path], named: Path, source: Path, *, force: bool) -> None:
    for output in filter(os.path.lexists, outputs):
        if output.exists() and any(output.samefile(read) for read in (source, config_beside(source)) if read):
            raise UserError(f"{output} is what is being exported. Choose another --output.")
        if output != named and not _earlier_config(output):  # even with --force, since the user never named it
            raise UserError(f"{output} exists, and is not an export's. Choose another --output.")
        if not force:
            raise UserError(f"{output} exists. Choose another --output, or replace it with --force.")


@torch.no_grad()
def _largest_error(model: export.Forward, exported: export.Forward, preprocessing: Preprocessing) -> float:
    """As a share of the largest logit. NaN if either gives one."""
    generator, errors = torch.Generator().manual_seed(0), []
    for batch_size in BATCH_SIZES:
        shape = (batch_size, 3, preprocessing.size, preprocessing.size)
        images = preprocessing.normalize(torch.randint(256, shape, generator=generator))
        expected = model(images)
        errors.append((exported(images) - expected).abs().max() / expected.abs().max().clamp(min=1e-6))
    return torch.stack(errors).max().item()
