"""Settings as command-line overrides: those in a user's YAML file, and the fewest that give a saved config."""

import copy
import functools
import json
import os
import re
import string
from collections.abc import Iterable, Sequence
from typing import Any

import yaml
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.errors import HydraException
from omegaconf._utils import get_yaml_loader  # which reads 1e-4 as a number, and refuses a key that is given twice
from omegaconf.errors import OmegaConfBaseException

from halfstep.engine.config import MAX_NAME_BYTES, Config
from halfstep.engine.config.cli import GROUPS, explain, load_config, no_such_option
from halfstep.engine.config.fields import CONFIGS, options_of
from halfstep.engine.config.keys import flatten, is_saved_config, typed, types_of_keys
from halfstep.engine.config.recipe import left_to_weights
from halfstep.engine.runtime.errors import UserError, file_errors

Settings = dict[str, Any]  # by dotted key, or by group

DRY_RUN = "--dry-run"

# The settings that others are derived from, in turn. They are matched first, so that the derived ones stay unset.
_SOURCES = (
    ("recipe.", "mode", "model.weights"),
    ("train.batch_size", "train.epochs", "data.image_size", "data.fit", "optim.name"),
    ("optim.lr", "optim.weight_decay", "data.eval_size"),
    ("",),
)
_TAKING_A_VALUE = {"--config-name", "-cn", "--config-path", "-cp", "--config-dir", "-cd", "--cfg", "-c"}  # Hydra's
_TAKING_A_VALUE |= {"--package", "-p", "--info", "-i", "--experimental-rerun"}
_FOLDER = ("run.dir", "run.name")
_TEXT_KEYS = {key for key, kind in types_of_keys().items() if kind is str}
_NOT_READ_AS_TEXT = re.compile(r"[-+]?([\d.][\d._e+-]*|inf|nan)|true|false", re.IGNORECASE)
_NOT_PARSED_BY_HYDRA = re.compile(r"[^\w\s/:+.$%*@?|-]", re.ASCII)


class _AsWritten(yaml.SafeLoader):
    """Leaves every value as text. Unlike yaml.BaseLoader, it follows merge keys."""

    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012


def composed(arguments: Sequence[str], defaults: Sequence[str] = ()) -> tuple[Config, list[str]]:
    """The config and its overrides, as on the command line. The caller's own Hydra and OmegaConf stay as they were."""
    state = copy.deepcopy(Singleton.get_state())
    try:
        overrides = for_hydra(arguments)
        overrides[:0] = [each for each in defaults if key_of(each) not in map(key_of, overrides)]
        return load_config(overrides), overrides
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(explain(error)) from error
    finally:
        Singleton.set_state(state)


def for_hydra(arguments: Sequence[str]) -> list[str]:
    """A command line with overrides in place of what Hydra does not know: YAML files and --dry-run."""
    words, flags = words_and_flags(arguments)
    if DRY_RUN in flags:
        words, flags = ["run.dry=true", *words], [flag for flag in flags if flag != DRY_RUN]
    return [*with_files_read(words), *flags]  # Hydra takes overrides only in one stretch, with no flag among them


def words_and_flags(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """A flag's value counts as a flag."""
    words: list[str] = []
    flags: list[str] = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        is_flag = word.startswith("-") or before in _TAKING_A_VALUE
        (flags if is_flag else words).append(word)
    return words, flags


def is_override(word: str) -> bool:
    """Whether it is a KEY=VALUE, a ~KEY or a file of settings, and not a flag or a plain word."""
    return not word.startswith("-") and ("=" in word or word.startswith("~") or _is_file(word))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def as_override(key: str, value: Any) -> str:
    """An override that Hydra reads back as exactly `value`."""
    return _spelt(key, value.replace("${", r"\${") if isinstance(value, str) else value)


def _spelt(key: str, value: Any) -> str:
    if isinstance(value, str) and key not in GROUPS:
        value = QuotedString(value, Quote.single).with_quotes()
    return f"{key}={'null' if value is None else value}"


def with_files_read(arguments: Sequence[str], overruled: Iterable[str] = ()) -> list[str]:
    """Replaces each YAML file by its overrides, except those that `arguments`, `overruled` or a later file set."""
    arguments = list(map(_as_typed, arguments))
    files = [word for word in arguments if _is_file(word)]
    if not files:
        return arguments
    given = {key_of(word) for word in arguments if word not in files} | set(overruled)
    read = {key_of(override): override for file in files for override in _overrides_in(file)}
    kept = [override for key, override in read.items() if key not in given]
    first = arguments.index(files[0])
    return [*arguments[:first], *kept, *(word for word in arguments[first:] if word not in files)]


def _as_typed(argument: str) -> str:
    """Quotes text that Hydra would refuse, such as run.dir=é, or take for a number: 1.10 is not the folder 1.1."""
    key, equals, value = argument.partition("=")
    if equals and not key_of(key):
        raise UserError(f"'{argument}' names no setting. Write KEY=VALUE.")
    if equals and key_of(key) in GROUPS:
        return _checked_group(argument)
    if not equals or key_of(key) not in _TEXT_KEYS or re.search(r"""['"(\[{\\]""", value):
        return argument
    return f"{key}={','.join(_as_text(each.strip(string.whitespace)) for each in value.split(','))}"


def _as_text(word: str) -> str:
    return f"'{word}'" if _NOT_READ_AS_TEXT.fullmatch(word) or _NOT_PARSED_BY_HYDRA.search(word) else word


def _checked_group(override: str) -> str:
    """Hydra raises a bare ValueError for an option that is not a name."""
    group, value = key_of(override), override.partition("=")[2]
    for option in map(str.strip, value.split(",")):
        is_odd = option.lower() in ("", "null") or option.startswith("{") or len(option) > MAX_NAME_BYTES
        if is_odd or _NOT_READ_AS_TEXT.fullmatch(option.strip("[]")):
            raise UserError(no_such_option(group, option))
    return override


def _is_file(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) and ("=" not in word or os.path.isfile(word))


def _overrides_in(path: str) -> list[str]:
    with file_errors("read", path), open(os.path.expanduser(path), "rb") as file:
        try:
            content = _with_text_keys(yaml.load(file, get_yaml_loader()) or {})
            file.seek(0)
            as_written = _with_text_keys(yaml.load(file, _AsWritten) or {})
        except yaml.YAMLError as error:
            raise UserError(explain(error, path)) from error
        except (ValueError, TypeError, LookupError, AttributeError) as error:  # which PyYAML's constructors let out
            raise UserError(f"cannot read {path} as YAML: a value does not fit its type or !!tag.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold settings, one on a line, such as `recipe: sprint`.")
    if "defaults" in content:
        raise UserError(f"{path} has a defaults list. Choose each group by its name, such as `recipe: sprint`.")
    settings = flatten(content)
    if is_saved_config(content):
        return [as_override(*setting) for setting in fewest_for(content).items() if setting[0] not in _FOLDER]
    numbers = {key for key in _TEXT_KEYS if isinstance(settings.get(key), int | float)}
    settings |= {key: text for key, text in flatten(as_written).items() if key in numbers}
    groups = {f"{group}.name": group for group in GROUPS}
    return [_as_typed(_spelt(groups.get(key, key), value)) for key, value in settings.items()]


def _with_text_keys(content: Any) -> Any:
    return json.loads(json.dumps(content))


def fewest_for(saved: dict[str, Any]) -> Settings:
    """The groups of a saved config, and the keys that they and the other keys do not imply."""
    wanted = flatten(typed(saved))
    chosen = {group: wanted[f"{group}.name"] for group in ("model", "recipe", "precision", "data")}
    chosen = {group: option for group, option in chosen.items() if option in options_of(group)}
    chosen["ops"] = max(options_of("ops"), key=lambda option: sum(wanted[key] == value for key, value in _ops(option)))
    chosen |= {key: wanted[key] for key in ("data.root", *_FOLDER) if wanted[key] is not None}
    for prefixes in (*_SOURCES, ("",)):
        implied = _composed(tuple(as_override(*each) for each in chosen.items() if each[0] not in _FOLDER))
        chosen |= {key: value for key, value in wanted.items() if key.startswith(prefixes) and implied[key] != value}
    if wanted["recipe.min_steps"]:  # or the size of the data would decide it
        chosen["train.epochs"] = wanted["train.epochs"]
    # The weights might decide these otherwise. A mean that is null stays theirs.
    return chosen | {key: wanted[key] for key in left_to_weights(typed(saved), chosen) if wanted[key] is not None}


def _ops(option: str) -> list[tuple[str, str]]:
    return list(flatten(yaml.safe_load((CONFIGS / "ops" / f"{option}.yaml").read_bytes()), "ops.").items())


@functools.cache
def _composed(overrides: tuple[str, ...]) -> Settings:
    return flatten(load_config(overrides, check=False))
