"""A whole evaluation: builds the parts from a config and the weights, predicts, and reports."""

import dataclasses
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from halfstep.data.batches import Batch, SyntheticImages
from halfstep.data.sampler import Request
from halfstep.engine.config import Config
from halfstep.engine.evaluation.output import refuse_foreign_files, report, subset_remark
from halfstep.engine.evaluation.predictions import predict_all
from halfstep.engine.evaluation.settings import follow_weights, given_keys, preprocessing_of
from halfstep.engine.evaluation.validation_set import only_present, open_validation_set
from halfstep.engine.job import SAME_COPY, begin_run, set_up_ops, start_job
from halfstep.engine.loading.datasets import describe_left_out
from halfstep.engine.loading.loaders import Transfer
from halfstep.engine.reporting.summary import header, what_ran
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.text import printable
from halfstep.engine.train_step.opset import OpSet
from halfstep.engine.weights import Weights
from halfstep.engine.weights.sources import weights_of

_AUDIT_IMAGES = 16


def evaluate(config: Config, overrides: Sequence[str]) -> dict[str, Any]:
    """Returns the contents of result.json. `overrides` tell which settings are the user's own."""
    given = given_keys(overrides)
    with start_job(config) as job:
        world = job.world
        weights = world.on_main(partial(_open_weights, config, given))  # so only one rank downloads, or needs the file
        config = follow_weights(config, weights, given, world.size)
        preprocessing = preprocessing_of(config.data, weights)
        world.on_main(lambda: weights.require_sizes([preprocessing.size]))
        job.config, data = world.on_all(partial(open_validation_set, config, weights, preprocessing, given))
        world.check_same("datasets", data.facts(), SAME_COPY)
        num_classes = weights.num_classes
        if config.eval.classes == "present":
            data, weights = only_present(data, weights)
        folder = job.claim_eval_folder()
        world.on_main(lambda: refuse_foreign_files(folder))
        config = job.config

        images = max(1, config.train.batch_size // (world.size * config.train.accumulate))
        convs, auditor = set_up_ops(config, world, weights.num_classes, max(2, images), [preprocessing.size])
        auditor.at_start(partial(_noise, weights.num_classes, preprocessing.size, world.device), for_training=False)
        ops = OpSet(config, world, convs)
        del ops.choices["optimizer"]  # so that it is not reported as having run
        if world.is_main:
            origin = f"{weights.origin}, {num_classes:,} classes"
            lines: dict[str, str | None] = {
                "data": f"{printable(data.description)}: {len(data.images):,} validation images",
                "copies": describe_left_out(data.left_out),
                "score": subset_remark(data, num_classes),
                "input": "; ".join([str(preprocessing), *weights.caveats]),
            }
            with suppress(OSError):  # a closed output must not cost the results. The last lines fail again
                print(header(weights.architecture, config.precision.name, ops, {"from": origin}, lines), flush=True)

        model = weights.build_model(ops.norm_layer(), ops.pool_layer()).to(world.device)
        ops.use_kernels(model, preprocessing.size)
        predictions = predict_all(model, ops, data, config, world, images)
        predictions.check(config.data.max_damaged)
        result = {
            **predictions.score.fields(),
            "damaged_val_images": len(predictions.damaged),
            "copied_val_images": data.left_out,
            "non_finite_val_images": predictions.non_finite,
            "names_digest": data.names_digest(),
            "num_classes": num_classes,
            "present_classes": len(data.present),
            "scored_classes": len(data.classes),
            "eval_classes": config.eval.classes,
            "weights": weights.source,
            "use_ema": weights.is_ema,
            "model": weights.architecture,
            "precision": config.precision.name,
            "preprocessing": dataclasses.asdict(preprocessing),
            **what_ran(ops, world.size, auditor.passed),
        }
        world.on_main(lambda: begin_run(folder, config))
        world.on_main(lambda: report(folder, data, predictions, result))
    return result


def _open_weights(config: Config, given: Collection[str]) -> Weights:
    if not config.model.weights:
        raise UserError(
            f"mode=eval needs weights. Add model.weights={config.run.dir or 'runs/NAME'}/checkpoints/best.pt, "
            "or public ones such as model.weights=hf:timm/resnet50.a1_in1k."
        )
    weights = weights_of(config, given)
    weights.require_classifier()
    if not {"data.eval_size", "data.image_size"} & set(given):
        weights.require_centre_crop("data.eval_size=")
    return weights


def _noise(num_classes: int, size: int, device: torch.device) -> Batch:
    """A random batch for the audit, since a validation set may be too small for it, or have only one class."""
    noise = SyntheticImages(_AUDIT_IMAGES, num_classes, size)
    return Transfer(device)(noise.load(Request(list(range(_AUDIT_IMAGES)), [])).batch)
