"""A whole evaluation: builds the parts from a config and the weights, predicts, and reports."""

import dataclasses
import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from halfstep.data.batches import SyntheticImages
from halfstep.data.sampler import Request
from halfstep.engine.audit import audit
from halfstep.engine.autotune.choose import choose_convs
from halfstep.engine.config import Config
from halfstep.engine.evaluation.folder import claim_folder
from halfstep.engine.evaluation.output import report
from halfstep.engine.evaluation.predictions import Predictions, predict_all
from halfstep.engine.evaluation.settings import follow_weights, given_keys
from halfstep.engine.evaluation.validation_set import ValidationSet, open_validation_set
from halfstep.engine.loading.loaders import worker_count
from halfstep.engine.reporting.summary import device_name
from halfstep.engine.runtime.distributed import DistributedContext, join_world
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.precision import DTYPES, is_emulated
from halfstep.engine.runtime.text import printable
from halfstep.engine.runtime.transfer import Transfer
from halfstep.engine.runtime.tuning import tune_process
from halfstep.engine.train_step.conv_plan import ConvPlan
from halfstep.engine.train_step.opset import OpSet
from halfstep.engine.training.diagnosis import explained_failures
from halfstep.engine.weights import Preprocessing, Weights, open_weights
from halfstep.ops.backend import fall_back

_AUDIT_IMAGES = 16


def evaluate(config: Config, overrides: Sequence[str]) -> dict[str, Any]:
    """Returns the contents of result.json. `overrides` tell which settings are the user's own."""
    given, world = given_keys(overrides), join_world(config.device)
    with world.left_cleanly(), explained_failures(config, world), ExitStack() as held:
        weights = world.on_main(lambda: _open_weights(config, given))  # so only one rank downloads, or needs the file
        preprocessing = follow_weights(config, weights, given, world.size)
        tune_process(config, world.device)
        data = open_validation_set(config.data, weights, preprocessing, holdout_is_given="data.holdout" in given)
        folder = world.on_main(lambda: claim_folder(config, held))
        config.run.dir = str(folder)

        batch_size = max(1, config.train.batch_size // (world.size * config.train.accumulate))
        convs = choose_convs(config, world, max(2, batch_size), [preprocessing.size])
        passed_audit = _audit(config, weights.num_classes, world, convs)
        ops = OpSet(config, world, convs)
        ops.mean, ops.std = (
            255 * torch.tensor(v, device=world.device) for v in (preprocessing.mean, preprocessing.std)
        )
        if world.is_main:
            print(_introduction(config, weights, preprocessing, data, ops), flush=True)
        model = weights.build_model(ops.norm_layer(), ops.pool_layer()).to(world.device)
        model.use_kernels(ops.conv_tiles(model, preprocessing.size))
        workers = worker_count(config.data, world)
        predictions = predict_all(model, ops, data, world, batch_size=batch_size, workers=workers)
        result = _scores(predictions) | {
            "num_classes": weights.num_classes,
            "weights": weights.source,
            "model": weights.architecture,
            "precision": config.precision.name,
            "preprocessing": dataclasses.asdict(preprocessing),
            "backends": {op: backend for op, backend in ops.backends().items() if op != "optimizer"},
            "conv_choices": convs.table if convs else None,
            "audit": "passed" if passed_audit else None,
            "ranks": world.size,
            "device": device_name(world.device),
            "torch": str(torch.__version__),
        }
        world.on_main(lambda: report(folder, config, data, predictions, result))
    return result


def _open_weights(config: Config, given: Collection[str]) -> Weights:
    if not config.model.weights:
        raise UserError(
            f"mode=eval needs weights. Add model.weights={config.run.dir or 'runs/NAME'}/checkpoints/best.pt, "
            "or public ones such as model.weights=hf:timm/resnet50.a1_in1k."
        )
    architecture = config.model.name if "model" in given else None
    weights = open_weights(config.model.weights, architecture=architecture, ema=config.model.use_ema)
    weights.require_classifier()
    return weights


def _audit(config: Config, num_classes: int, world: DistributedContext, convs: ConvPlan | None) -> bool:
    """Training's audit, on noise: a validation set may be too small for it, or of one class."""
    is_wanted = world.device.type == "cuda" if config.audit.at_start is None else config.audit.at_start
    if not is_wanted or "fused" not in vars(config.ops).values():
        return False
    assert config.data.eval_size
    noise = SyntheticImages(_AUDIT_IMAGES, num_classes, config.data.eval_size)
    batch = Transfer(world.device)(noise.load(Request(list(range(_AUDIT_IMAGES)), [])).batch)
    outcome = audit(config, num_classes, world.device, batch, plan=convs)
    # Every rank falls back if one must, so that result.json is true of them all.
    for op, why in {op: why for theirs in world.gather(outcome.fallbacks) for op, why in theirs.items()}.items():
        fall_back(op)
        if world.is_main:
            print(f"warning: using the slower portable form of {op}. {why}", file=sys.stderr)
    return not outcome.unproven


def _introduction(
    config: Config, weights: Weights, preprocessing: Preprocessing, data: ValidationSet, ops: OpSet
) -> str:
    emulated = " (emulated)" * is_emulated(ops.device, DTYPES[config.precision.name])
    lines = {
        "model": f"{weights.architecture} in {config.precision.name}{emulated} on {device_name(ops.device)}",
        "from": f"{weights.source}, {weights.num_classes:,} classes",
        "ops": ", ".join(f"{op}: {backend}" for op, backend in ops.backends().items() if op != "optimizer"),
        "conv": ops.convs.summary if ops.convs else None,
        "data": f"{printable(data.description)}: {len(data.images):,} validation images",
        "input": "; ".join([str(preprocessing), *weights.caveats]),
    }
    return "\n".join(f"{label:<7}{text}" for label, text in lines.items() if text)


def _scores(predictions: Predictions) -> dict[str, Any]:
    score = predictions.score
    return {
        "top1": score.top1,
        "top5": score.top5,
        "loss": score.loss,
        "correct1": score.correct1,
        "correct5": score.correct5,
        "val_images": score.images,
        "damaged_val_images": len(predictions.damaged),
    }
