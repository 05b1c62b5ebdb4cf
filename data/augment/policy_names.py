"""Parses a policy's name. It imports only the standard library, so that a config can be checked without torch."""

import re
from typing import NamedTuple

PLAIN_NAMES = ("none", "trivial", "rand")

_OPTION = re.compile(r"(m|n)(\d+)|(mmax)([1-9]\d*)|(inc)([01])|(mstd)(\d+(?:\.\d+)?)|(p)(0(?:\.\d+)?|1(?:\.0+)?)")


class RandOptions(NamedTuple):
    """The options of timm's RandAugment, by their names in its strings."""

    m: float = 10  # the magnitude, where 10 is full strength
    n: float = 2  # ops drawn for each image
    p: float = 0.5  # the chance that a drawn op is applied
    mstd: float = 0  # the magnitude's standard deviation. Over 100, it is uniform from 0 to m
    mmax: float = 10  # the magnitude's cap
    inc: float = 0  # if 1, every op gets stronger with the magnitude


def parse_policy(name: str) -> RandOptions | None:
    """The options in a name such as `rand-m7-mstd0.5-inc1`, or None for a plain name. Raises ValueError."""
    if name in PLAIN_NAMES:
        return None
    if not name.startswith("rand-"):
        raise ValueError(f"{name!r} is not a policy. Give {', '.join(PLAIN_NAMES)}, or one like rand-m7-mstd0.5-inc1.")
    options: dict[str, float] = {}
    for part in name.split("-")[1:]:
        if not (match := _OPTION.fullmatch(part)):
            raise ValueError(
                f"{name!r} has the option {part!r}. RandAugment takes m, n and mmax (whole numbers, mmax from 1), "
                "mstd (a number), p (0 to 1) and inc (0 or 1)."
            )
        key, value = filter(None, match.groups())
        if key in options:
            raise ValueError(f"{name!r} gives {key} twice.")
        options[key] = float(value)
    return RandOptions(**options)
