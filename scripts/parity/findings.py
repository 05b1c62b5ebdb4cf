"""From scored pairs to a verdict, with all the figures that the reports show. `Findings` is parity.json."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from halfstep.engine.config.overrides import Settings
from halfstep.scripts.parity import statistics
from halfstep.scripts.parity.arms import Arm, differing, has_fused_ops
from halfstep.scripts.parity.matching import Pair
from halfstep.scripts.parity.scoring import Score
from halfstep.scripts.parity.statistics import Sample, Verdict
from halfstep.scripts.runs import Run


@dataclass(frozen=True)
class Estimate:
    mean: float
    spread: float
    low: float
    high: float

    @classmethod
    def of(cls, sample: Sample, alpha: float) -> "Estimate":
        return cls(sample.mean, sample.spread, *sample.interval(alpha))


@dataclass(frozen=True)
class RunFindings:
    seed: int
    folder: str
    top1: float
    top5: float
    diverged: bool
    ips: float
    own_top1_by_epoch: dict[float, float]


@dataclass(frozen=True)
class ArmFindings:
    role: str
    variant: str
    compared: Settings
    backends: dict[str, str]
    devices: list[str]
    top1: Estimate
    top5: Estimate
    ips: Estimate
    runs: list[RunFindings]


@dataclass(frozen=True)
class Ratio:
    mean: float  # geometric
    low: float
    high: float


@dataclass(frozen=True)
class Findings:
    verdict: Verdict
    reason: str
    seeds_needed: int | None
    notes: list[str]
    margin: float
    alpha: float
    confidence: float
    p_value: float
    top1_gap: Estimate  # every gap is candidate − baseline, in points
    top5_gap: Estimate
    top1_gap_by_epoch: dict[float, Estimate]
    throughput_ratio: Ratio
    audit: str
    baseline: ArmFindings
    candidate: ArmFindings
    seeds: list[int]
    ranks: int
    val_images: int
    shared_settings: Settings
    command: str


@dataclass(frozen=True)
class Question:
    arms: Sequence[Arm]
    margin: float
    command: str
    look: int = 1
    notes: Sequence[str] = ()


def conclude(question: Question, pairs: Sequence[Pair], score: Callable[[Run], Score]) -> Findings:
    margin, first = question.margin, pairs[0].baseline
    alpha = statistics.alpha_at(question.look)
    runs = [run for pair in pairs for run in pair]
    scores = {run: score(run) for run in runs}
    compared = differing(first.settings, pairs[0].candidate.settings)
    baseline = _arm_findings(question.arms[0], [pair.baseline for pair in pairs], scores, compared, alpha)
    candidate = _arm_findings(question.arms[1], [pair.candidate for pair in pairs], scores, compared, alpha)
    both = list(zip(baseline.runs, candidate.runs, strict=True))
    val_images = first.result["val_images"]
    one_image = 100 / val_images

    def gap_in(accuracy: Callable[[RunFindings], float]) -> Sample:
        # Accuracy changes in whole images, so floor the spread at one image in case the seeds agree by chance.
        return Sample.of([accuracy(new) - accuracy(old) for old, new in both], least_spread=one_image)

    def gap_at(epoch: float) -> Sample:
        return gap_in(lambda run: run.own_top1_by_epoch[epoch])

    gap = gap_in(lambda run: run.top1)
    flaw = _flaw(baseline, candidate, margin, scores[first].guessing_top1, val_images)
    verdict, reason, seeds_needed = _judge(gap, margin, question.look, flaw)
    epochs = sorted(set.intersection(*(set(run.top1_by_epoch()) for run in runs)))
    log_ratio = Sample.of([math.log(new.ips / old.ips) for old, new in both])
    return Findings(
        verdict=verdict,
        reason=reason,
        seeds_needed=seeds_needed,
        notes=[*question.notes, *_notes(question, baseline, candidate, runs, one_image)],
        margin=margin,
        alpha=alpha,
        confidence=1 - 2 * alpha,
        p_value=statistics.equivalence_p_value(gap, margin),
        top1_gap=Estimate.of(gap, alpha),
        top5_gap=Estimate.of(gap_in(lambda run: run.top5), alpha),
        top1_gap_by_epoch={epoch: Estimate.of(gap_at(epoch), alpha) for epoch in epochs},
        throughput_ratio=Ratio(*map(math.exp, (log_ratio.mean, *log_ratio.interval(alpha)))),
        audit=_audit(runs),
        baseline=baseline,
        candidate=candidate,
        seeds=[pair.baseline.seed for pair in pairs],
        ranks=first.result["ranks"],
        val_images=val_images,
        shared_settings={key: value for key, value in first.settings.items() if key not in compared},
        command=question.command,
    )


def _arm_findings(
    arm: Arm, runs: Sequence[Run], scores: dict[Run, Score], compared: list[str], alpha: float
) -> ArmFindings:
    first, found = runs[0], []
    for run in runs:
        score, ips, curve = scores[run], run.result["ips"], run.top1_by_epoch()
        found.append(RunFindings(run.seed, str(run.folder), score.top1, score.top5, score.diverged, ips, curve))
    return ArmFindings(
        role=arm.role,
        variant=arm.variant,
        compared={key: first.settings.get(key) for key in compared},
        backends=first.result["backends"],
        devices=sorted({run.result["device"] for run in runs}),
        top1=Estimate.of(Sample.of([run.top1 for run in found]), alpha),
        top5=Estimate.of(Sample.of([run.top5 for run in found]), alpha),
        ips=Estimate.of(Sample.of([run.ips for run in found]), alpha),
        runs=found,
    )


def _flaw(baseline: ArmFindings, candidate: ArmFindings, margin: float, guessing: float, images: int) -> str | None:
    """Why agreement between these arms would prove nothing, however many seeds showed it."""
    only_ops = all(key.startswith("ops.") for key in baseline.compared)
    if only_ops and set(differing(baseline.backends, candidate.backends)) <= {"accuracy"}:  # it does not train
        return "Both arms trained on the same backends, so nothing was compared."
    if diverged := sum(run.diverged for run in (*baseline.runs, *candidate.runs)):
        return f"{diverged} of the runs diverged: their validation loss is not finite."
    luck = 3 * math.sqrt(guessing * (100 - guessing) / images)
    if baseline.top1.mean <= guessing + max(margin, luck):
        return (
            f"The baseline's top-1 of {baseline.top1.mean:.2f}% is too close to guessing ({guessing:.2f}%) for a fault "
            "to show. Train for longer, or validate on more images."
        )
    return None


def _judge(gap: Sample, margin: float, look: int, flaw: str | None) -> tuple[Verdict, str, int | None]:
    verdict = statistics.decide(gap, margin, statistics.alpha_at(look))
    if verdict is Verdict.DIFFERENT:
        side = "below" if gap.mean < 0 else "above"
        return verdict, f"The candidate's top-1 is {side} the baseline's by more than {margin:g} points.", None
    if flaw:
        return Verdict.INCONCLUSIVE, flaw, None
    if verdict is Verdict.EQUIVALENT:
        return verdict, f"The candidate's top-1 is within {margin:g} points of the baseline's.", None

    too_few = gap.count < statistics.FEWEST_SEEDS
    needed = statistics.seeds_needed(gap, margin, statistics.alpha_at(look if too_few else look + 1))
    if too_few:
        reason = f"A pass takes at least {statistics.FEWEST_SEEDS} seeds."
    else:
        reason = f"The gap may be smaller or larger than {margin:g} points."
    if gap.count > 1:
        seeds = f"about {needed:,}" if needed else f"over {statistics.MOST_SEEDS:,}"
        truth = statistics.likely_gap(gap)
        premise = f"the true gap is the {truth:+.2f} seen" if truth else "there is no true gap"
        reason += f" If {premise}, a verdict needs {seeds} seeds in all."
    return verdict, reason, needed


def _audit(runs: Sequence[Run]) -> str:
    passed = [run.result.get("audit") == "passed" for run in runs if has_fused_ops(run.settings)]
    if not passed:
        return "no fused ops"
    return "passed" if all(passed) else f"skipped in {passed.count(False)} of the {len(passed)} runs with fused ops"


def _notes(
    question: Question, baseline: ArmFindings, candidate: ArmFindings, runs: Sequence[Run], one_image: float
) -> Iterator[str]:
    if question.look > 1:
        overall = sum(map(statistics.alpha_at, range(1, question.look + 1)))
        yield (
            f"Seeds were added, so this is look {question.look} at the study and its test is stricter. "
            f"Over all its looks, the chance of a false pass is at most {100 * overall:.3g}%."
        )
    if one_image > question.margin:
        yield f"One validation image is worth {one_image:.2f} points, which is more than the margin."
    if min(baseline.top1.mean, candidate.top1.mean) > 100 - question.margin:
        yield "Both arms are within the margin of 100%. A task this easy can hide a fault."
    if "portable" in (*baseline.backends.values(), *candidate.backends.values()):
        yield "Ops that ran in portable form say nothing about their Triton kernels."
    if any(run.settings.get(key) is not None for run in runs for key in ("ema.decay", "ema.half_life_steps")):
        yield "The plain weights were scored, so the verdict says nothing about the EMA."
    if len({(run.result["device"], run.result.get("torch")) for run in runs}) > 1:
        yield "The runs did not all have the same device and torch version, which blurs the throughput ratio."
    for arm in (baseline, candidate):
        own = {run.seed: [*run.own_top1_by_epoch.values()][-1] for run in arm.runs if run.own_top1_by_epoch}
        worst = max((abs(own[run.seed] - run.top1) for run in arm.runs if run.seed in own), default=0)
        if worst > max(question.margin, 2.5 * one_image):
            yield f"The {arm.role}'s own evaluation is up to {worst:.2f} points away from the common evaluator's."
