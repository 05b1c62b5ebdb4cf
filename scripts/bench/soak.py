"""`halfstep bench soak`: memory and open files over a long run, with its evaluations, saves and loader workers."""

import argparse
import statistics
import tempfile
from contextlib import suppress

import psutil
from rich.console import Console

from halfstep.scripts.bench.harness import table_of
from halfstep.scripts.options import at_least
from halfstep.scripts.processes import TrainingJob, family_of

PARTS = 5
SMALL_RUN = ["model=resnet18", "data.image_size=24", "train.batch_size=8", "train.epochs=1000", "data.workers=1"]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="halfstep bench soak", description=__doc__)
    parser.add_argument("--steps", type=at_least(2 * PARTS), default=5000)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for the run, which is small by default")
    options = parser.parse_intermixed_args(argv)
    steps = options.steps
    samples: list[tuple[int, float, int]] = []  # step, MiB and open files
    cadence = [f"log.every_steps={max(1, steps // 200)}", f"checkpoint.every_steps={max(5, steps // 50)}"]
    with tempfile.TemporaryDirectory() as folder:
        settings = [*SMALL_RUN, *cadence, *options.overrides, f"train.max_steps={steps}", f"run.dir='{folder}'"]
        with TrainingJob(settings) as job:
            for step in job.steps():
                with suppress(psutil.Error):  # a worker may end while it is being looked at
                    family = family_of(job.process.pid)
                    memory = sum(_own_memory(process) for process in family) / 2**20
                    samples.append((step, memory, sum(process.num_fds() for process in family)))
    table = table_of("steps", "memory, MiB", "open files")
    for part in range(PARTS):
        first, last = part * steps // PARTS + 1, (part + 1) * steps // PARTS
        if inside := [sample[1:] for sample in samples if first <= sample[0] <= last]:
            table.add_row(f"{first}–{last}", *(f"{statistics.median(each):,.0f}" for each in zip(*inside, strict=True)))
    Console().print(table, "Medians, over the trainer and its workers. A page that they share counts once.", sep="\n")
    return 0


def _own_memory(process: psutil.Process) -> int:
    memory = process.memory_full_info()
    return getattr(memory, "pss", memory.uss)
