"""Checks each fused op against fp64 on the tensors that it really meets. See docs/audit.md."""

from halfstep.engine.audit.run import AuditFailure, Report, audit

__all__ = ["AuditFailure", "Report", "audit"]
