"""A whole run: builds the parts from a config, trains, and writes result.json."""

from contextlib import closing
from typing import Any

import torch

from engine.auditor import Auditor
from engine.config import Config
from engine.feed import Feed
from engine.files import to_json, write_text
from engine.loop import Loop
from engine.meter import Score
from engine.precision import is_emulated
from engine.reporter import MainReporter, Reporter
from engine.run_dir import create_run_dir
from engine.schedule import Schedule
from engine.step import Learner
from engine.tuning import tune_process
from engine.world import join_world


def run(config: Config) -> dict[str, Any]:
    """Trains as `config` says, and returns what it writes to result.json."""
    world = join_world(config.device)
    tune_process(config, world.device)
    feed = Feed(config, world)
    auditor = Auditor(config, world, feed)
    first_audit = auditor.before_training()
    learner = Learner(config, len(feed.data.classes), world)
    steps_per_epoch = feed.sampler.steps_per_epoch
    schedule = Schedule.from_config(config, steps_per_epoch)
    steps = range(min(schedule.total_steps, config.train.max_steps or schedule.total_steps))

    folder = world.on_main(lambda: create_run_dir(config))
    with closing(MainReporter(folder, config, steps, steps_per_epoch) if world.is_main else Reporter()) as reporter:
        loop = Loop(config, world, feed, learner, schedule, auditor, reporter, folder)
        reporter.say(_introduction(loop))
        if first_audit:
            reporter.audited(steps.start, first_audit)
        result = _result(loop, steps.stop, loop.run(steps))
        world.on_main(lambda: write_text(folder / "result.json", to_json(result, indent=2)))
        reporter.say(f"done: top-1 {result['top1']:.2f}%, {result['ips']:,.0f} images/s. Results are in {folder}")
    return result


def _introduction(loop: Loop) -> str:
    config, world, feed = loop.config, loop.world, loop.feed
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "the CPU"
    emulated = " (emulated)" if is_emulated(world.device, loop.learner.dtype) else ""
    scaled = config.optim.lr != config.recipe.lr
    lines = {
        "model": f"{config.model.name} in {config.precision.name}{emulated} on {device}",
        "ops": ", ".join(f"{op}: {backend}" for op, backend in loop.learner.ops.backends().items()),
        "data": f"{feed.data.description}: {len(feed.data.train):,} training and "
        f"{len(feed.data.val):,} validation images, {len(feed.data.classes):,} classes, {config.data.image_size} px",
        "batch": f"{config.train.batch_size} = {world.size} rank{'s' * (world.size > 1)} × "
        f"{config.train.accumulate} accumulated × {feed.sampler.micro_batch_size} images",
        "lr": f"{config.optim.lr:g}, {config.optim.schedule} schedule over {config.train.epochs} epochs"
        + f" (recipe={config.recipe.name} has {config.recipe.lr:g} at batch {config.recipe.batch_size})" * scaled,
        "folder": str(loop.folder),
    }
    return "\n".join(f"{label:<7}{text}" for label, text in lines.items())


def _result(loop: Loop, steps: int, score: Score) -> dict[str, Any]:
    assert loop.best is not None
    device = loop.world.device
    return {
        "top1": score.top1,
        "top5": score.top5,
        "loss": score.loss,
        "correct1": score.correct1,
        "correct5": score.correct5,
        "best_top1": loop.best.top1,
        "train_images": len(loop.feed.data.train),
        "val_images": score.images,
        "damaged_train_images": len(loop.feed.train_damage.known),
        "damaged_val_images": len(loop.feed.val_damage.known),
        "num_classes": len(loop.feed.data.classes),
        "steps": steps,
        "skipped_steps": loop.learner.updater.scaler_state().get("skipped_steps", 0),
        "ips": loop.stopwatch.images_per_second(),
        "backends": loop.learner.ops.backends(),
        "cuda_graph": loop.stepper.replays_cuda_graph,
        "audit": "passed" if loop.auditor.passed else None,
        "ranks": loop.world.size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "torch": str(torch.__version__),
    }
