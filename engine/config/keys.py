"""A config by its dotted keys, such as `train.epochs`."""

import dataclasses
import functools
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from halfstep.engine.config import Config
from halfstep.engine.config.fields import Affects, Setting


def _fields(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


SETTINGS: dict[str, Setting] = {key: field.metadata["setting"] for key, field in _fields(Config)}


def types_of_keys() -> dict[str, Any]:
    """Each key's type, whether or not it may also be None."""
    types: dict[str, Any] = {}
    for key, field in _fields(Config):
        arguments = typing.get_args(field.type)
        if field.type is Any:
            types[key] = type(field.default)
        else:
            types[key] = arguments[0] if type(None) in arguments else field.type
    return types


def flatten(config: Config | dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in (config if isinstance(config, dict) else dataclasses.asdict(config)).items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def updated(config: Config, values: Mapping[str, Any]) -> Config:
    """A copy with these values, by dotted key."""
    for key, value in values.items():
        config = _with_value(config, key, value)
    return config


def _with_value(section: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return dataclasses.replace(section, **{name: _with_value(getattr(section, name), rest, value) if rest else value})


@functools.cache
def schema() -> DictConfig:
    """The defaults, for settings to be merged into. OmegaConf would refuse that for a frozen dataclass."""
    root = OmegaConf.structured(Config)
    for section in {key.rpartition(".")[0] for key in SETTINGS}:
        OmegaConf.set_readonly(OmegaConf.select(root, section), None)
    return root


def typed(settings: Any) -> Config:
    """From nested dicts. An unknown key is refused, even from `+key=value`, and a missing one gets its default."""
    config = OmegaConf.to_object(OmegaConf.merge(schema(), settings))
    assert isinstance(config, Config)
    return config


def affects_result(key: str) -> bool:
    """The seed aside. A group's name counts, as does a key of a later release."""
    return key != "seed" and (key not in SETTINGS or SETTINGS[key].affects != Affects.NOTHING)


def settings_of(config: Config | dict[str, Any]) -> dict[str, Any]:
    """The settings that determine a run's result, except the seed."""
    return {key: value for key, value in flatten(config).items() if affects_result(key)}


def path_of(settings: dict[str, Any]) -> str:
    """One word for a run's ops: fused, reference, apex or mixed."""
    choices = {"fused" if value == "auto" else value for key, value in settings.items() if key.startswith("ops.")}
    if "apex" in choices:
        return "apex"
    return choices.pop() if len(choices) == 1 else "mixed"


def is_saved_config(content: Any) -> bool:
    """Whether a YAML file holds every setting, as a run of any release writes them, and not just a user's choice."""
    keys = flatten(content) if isinstance(content, dict) else {}
    return {"recipe.name", "recipe.eval_resize", "run.dir", "deterministic"} <= keys.keys()
