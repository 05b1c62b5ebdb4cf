"""The doctor's one report, as text and as JSON."""

import dataclasses
import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from rich.text import Text

from halfstep.engine.runtime.files import write_text
from halfstep.scripts.doctor.runner import Verdict

_COLOURS = {"passed": "green", "failed": "bold red", "skipped": "dim", "incomplete": "yellow"}


@dataclass
class Report:
    folder: Path
    environment: dict[str, str]
    verdicts: list[Verdict] = field(default_factory=list)

    @property
    def tally(self) -> str:
        counts = Counter(verdict.status for verdict in self.verdicts)
        return ", ".join(f"{count} {status}" for status, count in counts.items())

    def save(self) -> None:
        sections = [
            "\n".join(f"{name:<14}{value}" for name, value in self.environment.items()),
            "\n".join(headline(verdict).plain for verdict in self.verdicts),
            self.tally,
            *(f"== {verdict.name} ==\n{verdict.output}" for verdict in self.verdicts if verdict.output),
        ]
        write_text(self.folder / "report.txt", "\n\n".join(sections) + "\n")
        tasks = [dataclasses.asdict(verdict) | {"results": self._results_of(verdict)} for verdict in self.verdicts]
        write_text(self.folder / "report.json", json.dumps({"environment": self.environment, "tasks": tasks}, indent=2))

    def _results_of(self, verdict: Verdict) -> object:
        """What a benchmark wrote, if it got that far."""
        try:
            return json.loads((self.folder / "tasks" / f"{verdict.name}.json").read_text())
        except (FileNotFoundError, json.JSONDecodeError):
            return None


def headline(verdict: Verdict) -> Text:
    took = f"{verdict.seconds:.0f} s" if verdict.seconds else ""
    status = (f"{verdict.status:<11}", _COLOURS[verdict.status])
    return Text.assemble(status, f"{verdict.name:<19}{took:>6}  {verdict.summary}".rstrip())
