"""Times competing implementations fairly: interleaved, after warm-up, and with the device's own timers."""

import statistics
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from halfstep.ops.runtime.capture import garbage_collector_paused, recorder_for, seconds_for

Step = Callable[[], object]
Contender = Callable[[], Step]  # sets up state of its own, and returns the work to time
Mode = Literal["eager", "graphed"]

WARMUP_CALLS = 3
CALLS_PER_GRAPH = 10  # amortises the graph launch, since an op is only a small part of a training step's graph


class Unavailable(Exception):
    """A contender cannot run on this machine, which is not a failure. The message is the reason shown."""


class Stopped(Exception):
    """A contender in another process has failed, and has said why."""

    def __init__(self, outcome: "Untimed") -> None:
        super().__init__(outcome.reason)
        self.outcome = outcome


@dataclass(frozen=True)
class Timing:
    """Seconds per call, over the rounds."""

    median: float
    lower_quartile: float
    upper_quartile: float

    @classmethod
    def of(cls, samples: list[float]) -> "Timing":
        lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, lower, upper)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        return (self.upper_quartile - self.lower_quartile) / self.median


@dataclass(frozen=True)
class Untimed:
    reason: str
    failed: bool  # rather than unavailable

    @classmethod
    def because_of(cls, error: Exception) -> "Untimed":
        """A failure's traceback goes to stderr, since a table has room for only one line."""
        if isinstance(error, Stopped):
            return error.outcome
        message = str(error).strip().partition("\n")[0]
        if isinstance(error, Unavailable):
            return cls(message, failed=False)
        traceback.print_exception(error)
        return cls(f"failed: {type(error).__name__}: {message}", failed=True)


def modes_of(device: torch.device) -> tuple[Mode, ...]:
    return ("eager", "graphed") if device.type == "cuda" else ("eager",)


def time_interleaved(
    contenders: Mapping[str, Contender], device: torch.device, mode: Mode, *, rounds: int, turn_seconds: float
) -> dict[str, Timing | Untimed]:
    """Gives each contender one turn per round, so that clock drift or background load affects all equally.

    A turn repeats the work for about `turn_seconds`. A contender that raises drops out, and the rest continue.
    """
    turns: dict[str, Callable[[], float]] = {}
    untimed: dict[str, Untimed] = {}
    for name, contender in contenders.items():
        try:
            turns[name] = _prepare_turn(contender(), device, mode, turn_seconds)
        except Exception as error:
            untimed[name] = Untimed.because_of(error)
    outcomes = take_turns(turns, rounds) | untimed
    return {name: outcomes[name] for name in contenders}


def take_turns(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Timing | Untimed]:
    """Each turn returns the seconds that it measured."""
    untimed: dict[str, Untimed] = {}
    samples: dict[str, list[float]] = {name: [] for name in turns}
    with garbage_collector_paused():
        for round_index in range(rounds):
            order = [name for name in turns if name not in untimed]
            for name in reversed(order) if round_index % 2 else order:  # so that none always follows the same rival
                try:
                    samples[name].append(turns[name]())
                except Exception as error:
                    untimed[name] = Untimed.because_of(error)
    return {name: untimed.get(name) or Timing.of(samples[name]) for name in turns}


def _prepare_turn(step: Step, device: torch.device, mode: Mode, turn_seconds: float) -> Callable[[], float]:
    """Warms `step` up, and returns a function that takes one turn and gives its seconds per call."""
    work, calls = (_graphed(step, device), CALLS_PER_GRAPH) if mode == "graphed" else (step, 1)
    seconds_for(work, WARMUP_CALLS, device)
    repeats = max(1, round(turn_seconds * WARMUP_CALLS / seconds_for(work, WARMUP_CALLS, device)))
    return lambda: seconds_for(work, repeats, device) / (repeats * calls)


def _graphed(step: Step, device: torch.device) -> Step:
    """Replays CALLS_PER_GRAPH calls of `step` as one CUDA graph."""

    def calls() -> None:
        for _ in range(CALLS_PER_GRAPH):
            step()

    try:
        return recorder_for(device).warm_up_and_record(calls, warmups=2)
    except RuntimeError as error:
        if "synchronizing" in str(error):
            raise Unavailable("cannot be graphed: the host waits for the device") from error
        raise
