"""The defaults as the docs and the help state them."""

from typing import Any

import yaml

from halfstep.engine.config.cli import load_config
from halfstep.engine.config.fields import CONFIGS
from halfstep.engine.config.keys import flatten


def default_options() -> dict[str, str | None]:
    """The option that each group takes unless it is given one."""
    entries = yaml.safe_load((CONFIGS / "config.yaml").read_bytes())["defaults"]
    return {group: option for entry in entries if isinstance(entry, dict) for group, option in entry.items()}


def default_values() -> dict[str, Any]:
    """By dotted key, for a run on real data. The default data=demo shrinks a run, and no other dataset does."""
    return flatten(load_config(["data=imagenet"], check=False)) | {"data.name": default_options()["data"]}


def shown(value: Any) -> str:
    """A value as it would be typed. An unset one is empty."""
    if isinstance(value, list):
        return f"[{','.join(map(shown, value))}]"
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else f"{value:.4g}"
    return "" if value is None else str(value).lower()
