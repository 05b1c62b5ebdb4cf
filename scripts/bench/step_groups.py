"""Times trials in interleaved turns, in groups that fit in memory. The first trial is every group's baseline."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from halfstep.scripts.bench.step_worker import Measurement, Trial, Worker
from halfstep.scripts.bench.timing import Stopped, Timing, Untimed, take_turns

# Free memory needed to add a row, in multiples of the largest so far. Short of memory, cuDNN picks slower kernels.
ROOM_TO_JOIN = 2.0


@dataclass(frozen=True)
class Rounds:
    count: int
    turn_seconds: float
    deadline: float | None = None  # on time.monotonic()


@dataclass(frozen=True)
class Outcome:
    timing: Timing | Untimed
    images_per_second: float | None = None  # over all ranks
    relative_speed: float | None = None  # against the first trial's in the same group
    held_gib: float | None = None
    allocated_gib: float | None = None
    ran: str = ""


@dataclass
class _Member:
    trial: Trial
    worker: Worker
    latest: Measurement
    steps_per_turn: int

    def take_turn(self) -> float:
        self.latest = self.worker.run(self.steps_per_turn)
        return self.latest.seconds_per_step


def time_in_groups(trials: Sequence[Trial], start: Callable[[Trial], Worker], rounds: Rounds) -> dict[Trial, Outcome]:
    outcomes: dict[Trial, Outcome] = {}
    group: list[_Member] = []

    def finish_group() -> None:
        results = _time_group(group, trials[0], rounds)
        for member in list(group):
            outcomes.setdefault(member.trial, results[member.trial])  # the baseline keeps its first group's figures
            if member.trial != trials[0] or isinstance(results[member.trial].timing, Untimed):
                member.worker.close()
                group.remove(member)

    with ExitStack() as stack:
        # Workers import in parallel, but warm up one at a time so that nothing disturbs their autotuning.
        workers = {trial: stack.enter_context(closing(start(trial))) for trial in trials}
        for trial, worker in workers.items():
            if len(group) > 1 and group[-1].latest.free < ROOM_TO_JOIN * max(each.latest.held for each in group):
                finish_group()
            try:
                latest = worker.run(1, within=_time_to_warm_up(group, rounds))
            except Stopped as stop:
                outcomes[trial] = Outcome(stop.outcome)
            else:
                steps = max(1, round(rounds.turn_seconds / latest.seconds_per_step))
                group.append(_Member(trial, worker, latest, steps))
        if any(member.trial not in outcomes for member in group):
            finish_group()
    return {trial: outcomes[trial] for trial in trials}


def _time_to_warm_up(group: list[_Member], rounds: Rounds) -> float | None:
    """The time left for a warm-up, less the rounds of this group and of one more row as slow as its slowest."""
    if rounds.deadline is None:
        return None
    turns = [(member.steps_per_turn + 1) * member.latest.seconds_per_step for member in group]
    reserved = rounds.count * (sum(turns) + max(turns, default=rounds.turn_seconds))
    return rounds.deadline - time.monotonic() - reserved


def _time_group(group: list[_Member], baseline: Trial, rounds: Rounds) -> dict[Trial, Outcome]:
    timings = take_turns({repr(member.trial): member.take_turn for member in group}, rounds.count)
    outcomes: dict[Trial, Outcome] = {}
    baseline_speed = None
    for member, timing in zip(group, timings.values(), strict=True):
        trial, latest = member.trial, member.latest
        if isinstance(timing, Untimed):
            outcomes[trial] = Outcome(timing)
            continue
        speed = trial.ranks * trial.workload.batch_size / timing.median
        if trial == baseline:  # always the first of its group
            baseline_speed = speed
        relative = speed / baseline_speed if baseline_speed else None
        outcomes[trial] = Outcome(timing, speed, relative, latest.held, latest.allocated, latest.ran)
    return outcomes
