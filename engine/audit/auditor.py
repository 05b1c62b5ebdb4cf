"""When a run is audited, and what comes of it."""

import sys
from dataclasses import dataclass

from torch import Tensor

from halfstep.data.batches import Batch
from halfstep.engine.audit import AuditFailure, Report, audit
from halfstep.engine.config import Config
from halfstep.engine.loading.loaders import DataLoaders
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.train_step.conv_plan import ConvPlan
from halfstep.ops.backend import fall_back


@dataclass
class Auditor:
    config: Config
    world: DistributedContext
    loaders: DataLoaders
    passed: bool = False
    convs: ConvPlan | None = None

    def before_training(self, step: int) -> Report | None:
        """Runs before the real model exists, so that the scratch copy adds nothing to the peak memory."""
        settings = self.config.audit
        by_default = self.world.device.type == "cuda" or settings.every_steps is not None
        if not self._has_fused_ops or not (by_default if settings.at_start is None else settings.at_start):
            return None
        report = self._audit(self.loaders.batch_at(step), None)
        if report.unproven:
            raise AuditFailure(
                f"the audit saw only zeros or overflows for: {', '.join(report.unproven)}. That proves nothing. "
                "Check that the data has two classes or more, or skip the audit with audit.at_start=false."
            )
        self.passed = True
        return report

    def is_due(self, step: int) -> bool:
        every = self.config.audit.every_steps
        return self._has_fused_ops and every is not None and step % every == 0

    def during_training(self, batch: Batch, weights: dict[str, Tensor]) -> Report:
        return self._audit(batch, weights)

    @property
    def _has_fused_ops(self) -> bool:
        return "fused" in vars(self.config.ops).values()

    def _audit(self, batch: Batch, weights: dict[str, Tensor] | None) -> Report:
        report = audit(self.config, len(self.loaders.data.classes), self.world.device, batch, weights, self.convs)
        # Every rank falls back if one must, so that result.json is true of them all.
        fallbacks = {op: why for theirs in self.world.gather(report.fallbacks) for op, why in theirs.items()}
        for op in fallbacks:
            fall_back(op)
        if fallbacks and self.world.is_main:
            print(
                f"warning: using the slower portable form of: {', '.join(fallbacks)}. {next(iter(fallbacks.values()))}",
                file=sys.stderr,
            )
        return report
