"""All that one table shows. Runs and evaluations have other figures, so each kind gets a table of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from halfstep.scripts.compare.baselines import fill_in_speedups
from halfstep.scripts.compare.groups import Group, fill_in_settings, group_seeds, warnings_about
from halfstep.scripts.compare.summaries import Summary


@dataclass(frozen=True)
class Comparison:
    summaries: list[Summary]
    groups: list[Group]
    warnings: list[str]
    notes: list[str]  # on the speed-ups

    @property
    def is_of_evaluations(self) -> bool:
        return self.summaries[0].is_evaluation


def comparisons_of(summaries: Sequence[Summary], baseline: Sequence[Summary] = ()) -> list[Comparison]:
    """That of the runs, then that of the evaluations. `baseline` has the runs that the user chose, if any."""
    runs = [summary for summary in summaries if not summary.is_evaluation]
    evaluations = [summary for summary in summaries if summary.is_evaluation]
    return [_compared(kind, baseline) for kind in (runs, evaluations) if kind]


def _compared(summaries: list[Summary], baseline: Sequence[Summary]) -> Comparison:
    fill_in_settings(summaries)
    groups = group_seeds(summaries)
    notes = [] if summaries[0].is_evaluation else fill_in_speedups(groups, baseline)
    return Comparison(summaries, groups, warnings_about(summaries), notes)
