"""How a setting is declared: its field carries its help, its range, and when it may change."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

CONFIGS = Path(__file__).parents[2] / "configs"


class Rule(NamedTuple):
    allows: Callable[[Any], bool]
    wanted: str  # completes "it must be ..."


class Affects(enum.Enum):
    TRAINING = enum.auto()  # what is trained, so a resume may not change it
    SCHEDULE = enum.auto()  # the same, except that a resume which adds epochs may change it
    COMPUTING = enum.auto()  # how it is computed, or when it stops
    NOTHING = enum.auto()  # where a run reads or writes, and what it logs


@dataclass(frozen=True)
class Setting:
    default: Any  # as declared, before a group or the recipe has had its say
    help: str  # in Markdown, with links from docs/reference/
    rule: Rule | None
    affects: Affects
    may_differ_by_node: bool


def setting(
    default: Any, help: str, rule: Rule | None = None, affects: Affects = Affects.TRAINING, *, by_node: bool = False
) -> Any:
    metadata = {"setting": Setting(default, help, rule, affects, by_node)}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def options_of(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIGS / group).glob("*.yaml"))


def one_of(*choices: str) -> Rule:
    return Rule(lambda value: value in choices, f"one of {', '.join(choices)}")


def at_least(lowest: float) -> Rule:
    return Rule(lambda value: lowest <= value, f"{lowest} or more")


def between(lowest: int, highest: int) -> Rule:
    return Rule(lambda value: lowest <= value <= highest, f"{lowest} or more, and at most {highest:,}")


def pair(lowest: float, highest: float, wanted: str) -> Rule:
    """For two values in order, within these limits."""
    return Rule(lambda ends: len(ends) == 2 and lowest <= ends[0] <= ends[1] <= highest, wanted)


POSITIVE = Rule(lambda value: value > 0, "more than 0")
FRACTION = Rule(lambda value: 0 <= value <= 1, "between 0 and 1")
BELOW_ONE = Rule(lambda value: 0 <= value < 1, "0 or more, and less than 1")
EPOCHS = Rule(lambda values: all(0 < value < math.inf for value in values), "a list of epochs, such as [30,60]")
