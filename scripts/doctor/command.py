"""Runs the doctor's tasks, and reports each as it ends."""

import argparse
import shutil
import signal
import subprocess
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console

from halfstep.engine.runtime.distributed import DistributedContext, join_world
from halfstep.engine.runtime.errors import UserError, file_errors
from halfstep.scripts.bench.harness import describe_environment, print_environment
from halfstep.scripts.bench.step_worker import OUT_OF_TIME
from halfstep.scripts.doctor.plan import CHECKS, MINUTES, plan
from halfstep.scripts.doctor.report import Report, headline
from halfstep.scripts.doctor.runner import Verdict, run_tasks

GIB_PER_CHECK = 10


def run_doctor(args: argparse.Namespace) -> int:
    """Exits with 1 if a check failed, or if the machine has a GPU that torch cannot use."""
    deadline = time.monotonic() + 60 * (args.minutes or MINUTES)
    folder, console = _make_folder(args.out), Console(highlight=False, soft_wrap=True)
    try:
        world, verdicts = join_world(args.device), []
    except UserError as error:
        world, verdicts = DistributedContext(torch.device("cpu")), [Verdict("gpu", "failed", str(error))]
    report = Report(folder, _environment(world.device), verdicts)
    print_environment(report.environment, console)
    console.print("", *map(headline, verdicts), sep="\n")

    tasks = [task for task in plan(world.device.type, folder / "tasks", args.minutes) if task.name in args.only]
    if world.device.type == "cpu" and args.device != "cpu":
        report.verdicts += [Verdict(task.name, "skipped", "no GPU") for task in tasks]
        console.print(f"With no GPU, these were skipped: {', '.join(task.name for task in tasks)}.")
        console.print("--device cpu runs them here at small sizes.")
        tasks = []
    report.save()

    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the tasks are ended too
    with closing(run_tasks(tasks, folder / "tasks", deadline, _side_by_side(world))) as outcomes:
        for verdict in map(_note_unfinished_rows, outcomes):
            report.verdicts.append(verdict)
            report.save()  # each time, so that whatever ends this process leaves a report
            console.print(headline(verdict))
            if verdict.name not in CHECKS and verdict.output:
                console.print(f"{verdict.output}\n", markup=False)
    signal.signal(signal.SIGTERM, terminate)
    console.print(f"\n{report.tally}. The report is {folder / 'report.txt'}, with report.json beside it.", markup=False)
    return int(any(verdict.status == "failed" for verdict in report.verdicts))


def _make_folder(folder: Path | None) -> Path:
    folder = (folder or Path("runs", time.strftime("doctor-%Y%m%d-%H%M%S"))).resolve()
    with file_errors("create", folder, "Give --out a new folder."):
        if taken := [name for name in ("report.txt", "report.json") if (folder / name).exists()]:
            raise UserError(f"{folder} has a {taken[0]} already. Give --out a new folder.")
        (folder / "tasks").mkdir(parents=True)
    return folder


def _environment(device: torch.device) -> dict[str, str]:
    facts = describe_environment(device)
    facts["C compiler"] = shutil.which("gcc") or shutil.which("clang") or "none found, and Triton needs one on a GPU"
    if device.type == "cuda":
        facts["gpus"] = str(torch.cuda.device_count())
        facts["cuDNN"] = str(torch.backends.cudnn.version())
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            facts["driver"] = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    return facts


def _side_by_side(world: DistributedContext) -> int:
    """How many checks to run at once. They time nothing, and spend most of their time compiling."""
    if world.device.type != "cuda":
        return 1
    free_gib = torch.cuda.mem_get_info(world.device)[0] // 2**30
    return max(1, min(world.cores // 2, free_gib // GIB_PER_CHECK))


def _note_unfinished_rows(verdict: Verdict) -> Verdict:
    """A benchmark exits with 0 even if it had to skip rows, and reports them in its footnotes."""
    if verdict.name in CHECKS or verdict.status != "passed":
        return verdict
    if rows := verdict.output.count(f": {OUT_OF_TIME.reason}") + verdict.output.count(": failed: "):
        summary = f"rows that ran out of time, or rivals that failed: {rows}"
        return replace(verdict, status="incomplete", summary=summary)
    return replace(verdict, summary="")
