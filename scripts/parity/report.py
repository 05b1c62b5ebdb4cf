"""The findings in words: a few lines for the terminal, and report.md."""

import math

from halfstep.engine.runtime.text import markdown_code, markdown_fenced, markdown_table
from halfstep.scripts.parity.findings import ArmFindings, Estimate, Findings
from halfstep.scripts.parity.scoring import EVALUATOR


def summary(findings: Findings) -> str:
    arms = (findings.baseline, findings.candidate)
    pairs = zip(findings.baseline.runs, findings.candidate.runs, strict=True)
    lines = [
        *((arm.role, f"{arm.variant}: top-1 {_with_spread(arm.top1)}, {arm.ips.mean:,.0f} images/s") for arm in arms),
        ("gaps", "  ".join(f"{new.top1 - old.top1:+.2f}" for old, new in pairs)),
        ("mean gap", f"{_with_interval(findings.top1_gap)} points, at {_confidence(findings)} confidence"),
        ("speed", f"{_throughput(findings)} the baseline's"),
        ("audit", findings.audit),
        *(("note", note) for note in findings.notes),
        ("verdict", f"{findings.verdict}. {findings.reason}"),
    ]
    return "\n".join(f"{label:<11}{text}" for label, text in lines)


def markdown(findings: Findings, plot: str) -> str:
    baseline, candidate = findings.baseline, findings.candidate
    interval = f"{_confidence(findings)} interval"
    blocks = [
        f"# Parity: {findings.verdict}",
        findings.reason,
        "\n".join(f"- {note}" for note in findings.notes),
        markdown_table(
            ["Candidate against baseline", f"Mean ({interval})"],
            [
                ["Top-1 gap, in points", _with_interval(findings.top1_gap)],
                ["Top-5 gap, in points", _with_interval(findings.top5_gap)],
                ["Throughput", _throughput(findings)],
            ],
        ),
        f"Margin: ±{findings.margin:g} points of top-1. Equivalence test: p = {_number(findings.p_value, '.2g')}, "
        f"against {findings.alpha:g}. Audit: {findings.audit}.",
        f"![Top-1 by epoch, the gap by epoch, the final gap and the throughput]({plot})",
        "## Arms",
        _arms_table(baseline, candidate),
        "± is the standard deviation between seeds.",
        "## Seeds",
        f"Each run's last checkpoint, scored with {markdown_code(' '.join(EVALUATOR))} "
        f"on {findings.val_images:,} images.",
        _seeds_table(baseline, candidate),
        "## The gap by epoch",
        "From each run's own evaluations, in its own precision and on its own ops. The verdict does not use them.",
        markdown_table(
            ["Epoch", f"Top-1 gap ({interval})"],
            ([f"{epoch:.4g}", _with_interval(gap)] for epoch, gap in findings.top1_gap_by_epoch.items()),
        ),
        "## Command",
        markdown_fenced(findings.command),
        "## Shared settings",
        markdown_fenced(
            "\n".join(f"{k}={v}" for k, v in ({"ranks": findings.ranks} | findings.shared_settings).items())
        ),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _arms_table(baseline: ArmFindings, candidate: ArmFindings) -> str:
    def column(arm: ArmFindings) -> dict[str, str]:
        return {
            "Overrides": markdown_code(arm.variant),
            **{markdown_code(key): markdown_code(str(value)) for key, value in arm.compared.items()},
            "Backends": markdown_code(", ".join(f"{op}: {backend}" for op, backend in arm.backends.items())),
            "Device": markdown_code(", ".join(arm.devices)),
            "Top-1": _with_spread(arm.top1),
            "Top-5": _with_spread(arm.top5),
            "Images/s": _with_spread(arm.ips, ",.1f"),
        }

    left, right = column(baseline), column(candidate)
    return markdown_table(["", "Baseline", "Candidate"], ([label, left[label], right[label]] for label in left))


def _seeds_table(baseline: ArmFindings, candidate: ArmFindings) -> str:
    return markdown_table(
        ["Seed", "Baseline top-1", "Candidate top-1", "Gap", "Baseline top-5", "Candidate top-5", "Gap", "Throughput"],
        (
            [
                str(old.seed),
                *(f"{run.top1:.2f} (diverged)" if run.diverged else f"{run.top1:.2f}" for run in (old, new)),
                f"{new.top1 - old.top1:+.2f}",
                *(f"{run.top5:.2f}" for run in (old, new)),
                f"{new.top5 - old.top5:+.2f}",
                f"{new.ips / old.ips:.3f}×",
            ]
            for old, new in zip(baseline.runs, candidate.runs, strict=True)
        ),
    )


def _confidence(findings: Findings) -> str:
    return f"{100 * findings.confidence:.4g}%"


def _throughput(findings: Findings) -> str:
    ratio = findings.throughput_ratio
    return f"{ratio.mean:.3f}×" + (f" ({ratio.low:.3f} to {ratio.high:.3f})" if math.isfinite(ratio.high) else "")


def _with_interval(gap: Estimate) -> str:
    return f"{gap.mean:+.2f} " + (f"({gap.low:+.2f} to {gap.high:+.2f})" if math.isfinite(gap.high) else "(unbounded)")


def _with_spread(estimate: Estimate, style: str = ".2f") -> str:
    return f"{estimate.mean:{style}}" + (f" ± {estimate.spread:{style}}" if math.isfinite(estimate.spread) else "")


def _number(value: float, style: str) -> str:
    return f"{value:{style}}" if math.isfinite(value) else "n/a"
