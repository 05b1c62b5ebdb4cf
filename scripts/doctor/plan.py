"""What the doctor runs, most important first, and for how long."""

from functools import partial
from pathlib import Path

from halfstep.scripts.doctor.runner import Task
from halfstep.scripts.processes import ROOT, python

MINUTES = 7.75  # the total time that the budgets below assume
CHECKS = (
    *("kernels-fp16", "graph", "conv", "no-sync", "nccl", "two-ranks", "training", "recipes"),
    *("kernels-bf16", "kernels-fp32", "apex"),
)
CHECK_SECONDS = 300
_GRACE_SECONDS = 12  # for a benchmark to start, and to print what it has

_UNCOMPILED = "stock stock-graph apex"
# A budget only has to stop a hang: a tight one would cut off an important benchmark to make time for a lesser one.
_ESSENTIAL = {
    "step-resnet50": (f"step --models resnet50 --rows {_UNCOMPILED}", 240),
    "step-resnext101": (f"step --models resnext101_32x4d --rows {_UNCOMPILED}", 300),
    "recipe-sprint": ("recipe sprint", 420),
    "conv-choices": ("conv", 240),
    "compile-resnet50": ("step --models resnet50 --rows compile compile-graph", 300),
}
_BENCHMARKS = _ESSENTIAL | {
    "ops": ("ops --no-compile --classes 1000", 180),
    "ablations": ("step --models resnet50 --rows ablations", 200),
    "compile-resnext101": ("step --models resnext101_32x4d --rows compile compile-graph", 400),
}
_SMALL = {
    "step": "--models resnet18 --batch-size 4 --image-size 32 --rounds 2 --turn-seconds 0",
    "recipe": "model=resnet18 data.image_size=48 train.batch_size=4 --steps 2",
    "ops": "--elements 100000 --images 2 --rounds 2 --turn-seconds 0",
}
NAMES = (*CHECKS, "traffic", *_BENCHMARKS)


def plan(device_type: str, folder: Path, minutes: float | None) -> list[Task]:
    """Budgets scale up with `minutes`. They never shrink, since a check that exceeds its budget fails.

    Unless the user has set a limit, the checks and the essential benchmarks run however long that takes.
    """
    stretch = max(1.0, (minutes or MINUTES) / MINUTES)
    unlimited = minutes is None
    seconds = CHECK_SECONDS * stretch
    tasks = [Task(name, partial(_check, name, device_type), seconds, is_essential=unlimited) for name in CHECKS]
    tasks.append(Task("traffic", partial(_bench, "traffic", device_type, folder / "traffic.json"), seconds))
    for name, (arguments, seconds) in _BENCHMARKS.items():
        command = partial(_bench, arguments, device_type, folder / f"{name}.json")
        is_essential = unlimited and name in _ESSENTIAL
        tasks.append(Task(name, command, seconds * stretch, is_timed=True, is_essential=is_essential))
    return tasks


def _check(name: str, device_type: str, _seconds: float) -> list[str]:
    return python("-m", "halfstep.scripts.doctor.checks", name, device_type)


def _bench(arguments: str, device_type: str, json: Path, seconds: float) -> list[str]:
    benchmark, *options = arguments.split()
    if benchmark != "traffic":
        options += ["--device", device_type]
    if benchmark == "step":
        options += ["--turn-seconds", "0.2", "--time-limit", f"{max(1, seconds - _GRACE_SECONDS):.0f}"]
    if device_type == "cpu":
        options += _SMALL.get(benchmark, "").split()
    return python(str(ROOT / "__main__.py"), "bench", benchmark, *options, "--json", str(json))
