from pathlib import Path
from typing import Any, NamedTuple


class Ending(NamedTuple):
    """How a job ended, if not by an error."""

    result: dict[str, Any] | None = None  # what result.json holds. None after a dry run, a signal or the time limit
    folder: Path | None = None  # of a training run
    signal: int = 0  # that stopped it. It has saved
