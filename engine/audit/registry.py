"""The fused ops that the audit knows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from halfstep.data.batches import Batch
from halfstep.engine.audit.compare import Results
from halfstep.engine.train_step.step import TrainStep

Record = Callable[[Results], None]
Tap = Callable[[TrainStep, Batch, Record], None]


@dataclass(frozen=True)
class Check:
    tap: Tap
    kernels: Sequence[str]  # the op's modules in ops/kernels


EMA_RATE = 0.25  # of the watched step

CHECKS: dict[str, Check] = {}


def audits(op: str, *, kernels: Sequence[str]) -> Callable[[Tap], Tap]:
    """Registers the check of `ops.<op>`.

    The decorated function hooks into a scratch train_step, which then takes one step on the batch and is thrown away.
    It calls `record` with each result that the op produces during that step.
    """

    def register(tap: Tap) -> Tap:
        CHECKS[op] = Check(tap, kernels)
        return tap

    return register
