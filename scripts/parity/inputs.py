"""Checks a study's finished run as the trainer would on a resume, so that it never answers for other files."""

import torch

from halfstep.engine.checkpoints.resume import has_other_validation_set
from halfstep.engine.checkpoints.upgrade import upgrade
from halfstep.engine.config import Config
from halfstep.engine.config.keys import typed, updated
from halfstep.engine.job import open_loaders
from halfstep.engine.loading.datasets import open_dataset
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.training.inputs import checked_inputs
from halfstep.engine.training.setup import Start
from halfstep.engine.weights.seen import without_seen
from halfstep.engine.weights.sources import is_missing
from halfstep.engine.weights.teacher import open_teacher
from halfstep.scripts.runs import Run


def require_same_inputs(run: Run, wanted: Config) -> None:
    """The pixels, the initial weights and the teacher that `wanted` names must be those that `run` had."""
    saved = upgrade(run.load_checkpoint(), run.folder)
    if not saved["inputs"]:  # an earlier release did not record them
        return
    paths = {"data.root": wanted.data.root, "distill.teacher": wanted.distill.teacher}
    config, world = updated(typed(saved["config"]), paths), DistributedContext(torch.device("cpu"))
    data = without_seen(open_dataset(config.data, config.augment, pinned=False), config.data, [], saved, world)
    source = config.distill.teacher
    teacher = open_teacher(config, data.classes) if source and not is_missing(source) else None
    if not teacher:  # a finished run needs none, so one that is gone is not compared
        saved["inputs"]["teacher"] = None
    loaders, advice = open_loaders(config, world, data), "Put that back as it was, or choose another --dir."
    try:
        inputs = checked_inputs(loaders, Start(config, data, saved, None, teacher), None, run.folder)
    except UserError as error:
        raise UserError(f"{str(error).splitlines()[0]}\n{advice}") from error
    may_be_repaired = bool(saved["damaged"]["val"])  # as the evaluator asks
    if not may_be_repaired and has_other_validation_set(saved, data, inputs):
        raise UserError(f"{run.folder} holds a run with other validation images.\n{advice}")
