"""Decides when a job is audited, and acts on the result."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from halfstep.data.batches import Batch
from halfstep.engine.audit.run import AuditFailure, Report
from halfstep.engine.config import AuditConfig
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.ops.runtime.backend import fall_back


@dataclass
class Auditor:
    settings: AuditConfig
    world: DistributedContext
    check: Callable[[Batch, dict[str, Tensor] | None], Report] | None  # None for a job with no fused op
    passed: bool = False

    def at_start(self, load_batch: Callable[[], Batch], *, for_training: bool) -> Report | None:
        """Call it before the real model exists, so that the scratch copy adds nothing to the peak memory."""
        by_default = self.world.device.type == "cuda" or (for_training and self.settings.every_steps is not None)
        if not self.check or not (by_default if self.settings.at_start is None else self.settings.at_start):
            return None
        report = self.audit(load_batch())
        if report.unproven and for_training:
            raise AuditFailure(
                f"the audit saw only zeros or overflows for: {', '.join(report.unproven)}. That proves nothing. "
                "Use data with two classes or more, a larger batch or image size, or skip it with audit.at_start=false."
            )
        self.passed = not report.unproven
        return report

    def is_due(self, step: int) -> bool:
        return bool(self.check and self.settings.every_steps and step % self.settings.every_steps == 0)

    def audit(self, batch: Batch, weights: dict[str, Tensor] | None = None) -> Report:
        assert self.check
        report = self.world.on_all(partial(self.check, batch, weights))
        # If one rank must fall back, all do, so that result.json describes every rank.
        fallbacks = {op: why for theirs in self.world.gather(report.fallbacks) for op, why in theirs.items()}
        for op in fallbacks:
            fall_back(op)
        if fallbacks and self.world.is_main:
            print(
                f"warning: using the slower portable form of: {', '.join(fallbacks)}. {next(iter(fallbacks.values()))}",
                file=sys.stderr,
            )
        return report
