"""Times jobs in interleaved turns, in groups (heats) that fit in memory. The first job is every heat's baseline."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from halfstep.scripts.bench.step_worker import Job, Reading, Worker
from halfstep.scripts.bench.timing import Stopped, Timing, Untimed, take_turns

# Free memory needed to add a row, in multiples of the largest so far. Short of memory, cuDNN picks slower kernels.
ROOM_TO_JOIN = 2.0


@dataclass(frozen=True)
class Schedule:
    rounds: int
    turn_seconds: float
    deadline: float | None = None  # on time.monotonic()


@dataclass(frozen=True)
class Outcome:
    timing: Timing | Untimed
    images_per_second: float | None = None  # over all ranks
    relative_speed: float | None = None  # against the first job's in the same heat
    held_gib: float | None = None
    allocated_gib: float | None = None
    ran: str = ""


@dataclass
class _Entrant:
    job: Job
    worker: Worker
    reading: Reading  # the latest
    steps_per_turn: int

    def take_turn(self) -> float:
        self.reading = self.worker.run(self.steps_per_turn)
        return self.reading.seconds_per_step


def run_heats(jobs: Sequence[Job], start: Callable[[Job], Worker], schedule: Schedule) -> dict[Job, Outcome]:
    outcomes: dict[Job, Outcome] = {}
    heat: list[_Entrant] = []

    def finish_heat() -> None:
        results = _run_heat(heat, jobs[0], schedule)
        for entrant in list(heat):
            outcomes.setdefault(entrant.job, results[entrant.job])  # the baseline keeps its first heat's figures
            if entrant.job != jobs[0] or isinstance(results[entrant.job].timing, Untimed):
                entrant.worker.close()
                heat.remove(entrant)

    with ExitStack() as stack:
        # Workers import in parallel, but warm up one at a time so that nothing disturbs their autotuning.
        workers = {job: stack.enter_context(closing(start(job))) for job in jobs}
        for job, worker in workers.items():
            if len(heat) > 1 and heat[-1].reading.free < ROOM_TO_JOIN * max(each.reading.held for each in heat):
                finish_heat()
            try:
                reading = worker.run(1, within=_time_to_warm_up(heat, schedule))
            except Stopped as stop:
                outcomes[job] = Outcome(stop.outcome)
            else:
                steps = max(1, round(schedule.turn_seconds / reading.seconds_per_step))
                heat.append(_Entrant(job, worker, reading, steps))
        if any(entrant.job not in outcomes for entrant in heat):
            finish_heat()
    return {job: outcomes[job] for job in jobs}


def _time_to_warm_up(heat: list[_Entrant], schedule: Schedule) -> float | None:
    """The time left for a warm-up, after reserving the rounds of this heat plus one more row as slow as its slowest."""
    if schedule.deadline is None:
        return None
    turns = [(entrant.steps_per_turn + 1) * entrant.reading.seconds_per_step for entrant in heat]
    rounds = schedule.rounds * (sum(turns) + max(turns, default=schedule.turn_seconds))
    return schedule.deadline - time.monotonic() - rounds


def _run_heat(heat: list[_Entrant], yardstick: Job, schedule: Schedule) -> dict[Job, Outcome]:
    timings = take_turns({repr(entrant.job): entrant.take_turn for entrant in heat}, schedule.rounds)
    speeds = {
        entrant.job: entrant.job.ranks * entrant.job.workload.batch_size / timing.median
        for entrant, timing in zip(heat, timings.values(), strict=True)
        if isinstance(timing, Timing)
    }
    outcomes = {}
    for entrant, timing in zip(heat, timings.values(), strict=True):
        if speed := speeds.get(entrant.job):
            relative, reading = speed / speeds[yardstick] if yardstick in speeds else None, entrant.reading
            outcomes[entrant.job] = Outcome(timing, speed, relative, reading.held, reading.allocated, reading.ran)
        else:
            outcomes[entrant.job] = Outcome(timing)
    return outcomes
