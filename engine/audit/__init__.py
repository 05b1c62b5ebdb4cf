"""Checks each fused op against fp64 on the tensors that it really meets. See docs/checking.md#audit."""

from halfstep.engine.audit.run import AuditFailure, Report, audit

__all__ = ["AuditFailure", "Report", "audit"]
