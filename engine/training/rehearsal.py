"""Finds out before step 1 whether a run fits its card, and with which `train.accumulate`."""

import gc
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from halfstep.data.batches import Batch
from halfstep.engine.audit import Report
from halfstep.engine.audit.auditor import Auditor
from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.config import Config
from halfstep.engine.config.keys import updated
from halfstep.engine.config.schedule import rising_sizes
from halfstep.engine.job import open_loaders, set_up_ops
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.convs import ConvPlan
from halfstep.engine.train_step.opset import OpSet
from halfstep.engine.train_step.step import TrainStep, load_weights
from halfstep.engine.train_step.stepper import Stepper
from halfstep.engine.train_step.teacher import Teacher
from halfstep.engine.training.divergence import fault_before_saving
from halfstep.engine.training.own_parts import check_outputs
from halfstep.engine.training.setup import Start
from halfstep.engine.training.validation import wanted_cache_bytes
from halfstep.engine.weights import Weights
from halfstep.engine.weights.teacher import describe_teacher, input_of
from halfstep.ops.fusion import plans_of
from halfstep.ops.fusion.plans import Plan

# Left free for what comes later: cuDNN's workspaces at other sizes, kernels that load on first use, NCCL's buffers.
HEADROOM_BYTES = 2**30
MOST_HEADROOM = 0.1  # of a small card
STEPS_OF_BATCHES = 3  # two steps are in flight while the next one's batches arrive


class Kernels(NamedTuple):
    """What was chosen and checked for a run's batches."""

    convs: ConvPlan | None
    auditor: Auditor
    first_audit: Report | None
    teacher: Teacher | None
    has_room_for_cache: bool  # on the card, for the validation crops
    fusion_plans: dict[str, tuple[Plan, ...]]  # of a timm ResNet. Timed at a smaller size, it might fold fewer blocks


def rehearsed(
    start: Start, world: DistributedContext, model: nn.Module | None, *, is_auto: bool
) -> tuple[Config, Kernels]:
    """Tries ever higher `train.accumulate`, until no rank runs out of memory. Returns the config with that value.

    Unless `is_auto`, a run that needs more than it asked for stops, since BatchNorm would see other batches.
    """
    train = start.config.train
    asked = _recorded_accumulate(start.saved, world.size) if is_auto and start.saved else train.accumulate
    share = train.batch_size // world.size
    for accumulate in (parts for parts in range(asked, share // 2 + 1) if share % parts == 0):
        config = updated(start.config, {"train.accumulate": accumulate})
        try:
            kernels = _attempt(start._replace(config=config), world, model)
        except torch.OutOfMemoryError:
            if world.is_main:
                print(f"Batches of {share // accumulate} images do not fit in the card's memory.", flush=True)
        else:
            if is_auto or accumulate == asked:
                return config, kernels
            raise UserError(
                f"out of memory with {share // asked} images at a time, in a rehearsal before the first step.\n"
                f"train.accumulate={accumulate} fits, and keeps the global batch of {train.batch_size}. "
                "train.accumulate=auto finds that by itself."
            )
        finally:
            if world.device.type == "cuda":
                _free_card()
                torch.cuda.reset_peak_memory_stats(world.device)  # the run's peak leaves out the room that was kept
    raise UserError(
        "out of memory with any train.accumulate, in a rehearsal before the first step.\n"
        "Lower data.image_size, choose a smaller model, or end the card's other processes."
    )


def _recorded_accumulate(saved: Checkpoint, ranks: int) -> int:
    """What gives BatchNorm the batches that it has had, where these ranks can."""
    parts = saved["config"]["train"]["accumulate"] * len(saved["rank_statistics"])
    return parts // ranks if parts % ranks == 0 else 1


def _attempt(start: Start, world: DistributedContext, model: nn.Module | None) -> Kernels:
    """All that depends on `train.accumulate`: the kernels, their audit and the rehearsal."""
    config = start.config
    if config.compile:
        torch.compiler.reset()  # earlier attempts and a sweep's earlier jobs count towards its limit on recompiling
    loaders = open_loaders(config, world, start.data)
    sizes = sorted({*rising_sizes(config.data), config.data.image_size})
    convs, auditor = set_up_ops(config, world, len(start.data.classes), loaders.sampler.micro_batch_size, sizes)
    first_step = start.saved["step"] if start.saved else 0
    first_audit = auditor.at_start(partial(loaders.batch_at, first_step), for_training=True)
    teacher = _set_up_teacher(start.teacher, config, loaders, sizes, first_step) if start.teacher else None
    kernels = Kernels(convs, auditor, first_audit, teacher, has_room_for_cache=False, fusion_plans={})
    if world.device.type != "cuda":
        return kernels
    if cache_bytes := wanted_cache_bytes(config, loaders):
        with suppress(torch.OutOfMemoryError):  # the crops are no reason to accumulate
            return rehearse(config, loaders, kernels, model, cache_bytes)
        _free_card()
    return rehearse(config, loaders, kernels, model)


def _set_up_teacher(weights: Weights, student: Config, loaders: DataLoaders, sizes: list[int], step: int) -> Teacher:
    """Its kernels are chosen and audited as for an evaluation of it."""
    world, its_input = loaders.world, input_of(weights)
    own = {"mode": "eval", "data.mean": list(its_input.mean), "data.std": list(its_input.std), "model.drop_path": 0.0}
    config = updated(student, own | student.model.settings_for(weights.architecture) | {"train.sync_batch_norm": False})
    convs, auditor = set_up_ops(config, world, weights.num_classes, loaders.sampler.micro_batch_size, sizes)
    auditor.at_start(partial(loaders.batch_at, step), for_training=False)
    ops = OpSet(config, world, convs)
    description = describe_teacher(weights, student)
    return world.on_all(
        lambda: Teacher(weights.build_model(ops.norm_layer(), ops.pool_layer()), ops, config, description)
    )


def _free_card() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def rehearse(
    config: Config, loaders: DataLoaders, kernels: Kernels, model: nn.Module | None, cache_bytes: int = 0
) -> Kernels:
    """Does all that will take the run's memory, and returns `kernels` with what that has settled.

    Every rank raises if one runs out of memory.

    The scratch step is of one rank, so that none waits in a collective for another that has run out. If it has the
    user's model, that is put back as it was.
    """
    world, last_step = loaders.world, config.train.epochs * loaders.sampler.steps_per_epoch - 1
    largest = world.on_all(lambda: loaders.batch_at(last_step))
    alone = updated(config, {"train.batch_size": config.train.batch_size // world.size, "train.sync_batch_norm": False})

    def on_this_rank() -> tuple[bool, dict[str, tuple[Plan, ...]]]:
        classes, one_rank = len(loaders.data.classes), DistributedContext(world.device)
        # If a capture fails, the run itself will say why.
        scratch = TrainStep(
            alone, classes, one_rank, kernels.convs, model, loaders.class_weights, lambda _: None, kernels.teacher
        )
        if not scratch.is_adopted:
            return _run_everything(scratch, loaders, largest, cache_bytes), plans_of(scratch.model)
        check_outputs(scratch, loaders.data)
        weights = scratch.state_dict()["model"]
        try:
            return _run_everything(scratch, loaders, largest, cache_bytes), {}
        finally:
            scratch.model.zero_grad()
            load_weights(scratch.model, weights)

    is_graphed, plans = world.on_all(on_this_rank)
    # An eager step allocates as it goes, and could not be tried again if the crops had left it too little.
    has_room = all(world.gather(is_graphed)) and cache_bytes > 0
    return kernels._replace(has_room_for_cache=has_room, fusion_plans=plans)


def _run_everything(scratch: TrainStep, loaders: DataLoaders, largest: Batch, cache_bytes: int) -> bool:
    """In an order that has each part run while the graphs of the others are alive."""
    accumulate = scratch.config.train.accumulate
    spare_bytes = _spare_bytes(scratch, loaders.world, largest.pixels.nbytes * accumulate)
    spare = torch.empty(spare_bytes + cache_bytes, dtype=torch.uint8, device=scratch.world.device)
    validation = loaders.blank_validation_batches()
    stepper = Stepper(scratch)

    scratch.evaluate(validation[:1])
    stepper.step([largest] * accumulate, lr=0.0)
    if not stepper.replays_cuda_graph:  # a stock optimizer's state exists only from the second step on
        stepper.step([largest] * accumulate, lr=0.0)
    scratch.evaluate(validation, ema=True)
    fault_before_saving(scratch, largest)
    del spare
    return stepper.replays_cuda_graph


def _spare_bytes(scratch: TrainStep, world: DistributedContext, step_bytes: int) -> int:
    """What the run will hold and the rehearsal does not."""
    card_bytes = torch.cuda.get_device_properties(world.device).total_memory
    spare = min(HEADROOM_BYTES, int(MOST_HEADROOM * card_bytes)) + STEPS_OF_BATCHES * step_bytes
    if world.size > 1:  # the gradients are copied to be all-reduced
        spare += sum(weight.nbytes for weight in scratch.model.parameters())
    return spare
