"""Checks each fused op against fp64 on the tensors of a real training step. See docs/design/checks.md#audit."""

from halfstep.engine.audit.run import AuditFailure, Report, audit

__all__ = ["AuditFailure", "Report", "audit"]
