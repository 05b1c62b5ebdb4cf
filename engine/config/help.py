"""Help on the settings for a terminal, made from their fields and from the groups' files."""

import itertools
import re
import shutil
import textwrap
from collections.abc import Mapping

import yaml

from halfstep.engine.config.cli import GROUPS, no_such_option
from halfstep.engine.config.defaults import default_options, default_values, shown
from halfstep.engine.config.fields import CONFIGS, Affects, options_of
from halfstep.engine.config.keys import SETTINGS, flatten, types_of_keys
from halfstep.engine.runtime.errors import UserError

SECTIONS = list(dict.fromkeys(key.rpartition(".")[0] for key in SETTINGS if "." in key))

_WIDEST = 100
_GLOBAL = "# @package _global_"  # opens an option's file whose keys are not all in the group's own section
_TYPES = {
    bool: "true or false",
    int: "integer",
    float: "number",
    str: "text",
    list[int]: "list of integers",
    list[float]: "list of numbers",
    list[str]: "list of names",
}
_ON_RESUME = {
    Affects.TRAINING: "may not change",
    Affects.SCHEDULE: "may change only if train.epochs is raised, and the learning rates already used stay the same",
    Affects.COMPUTING: "may change",
    Affects.NOTHING: "may change",
}


def outline() -> str:
    """The name of every group and section, and of the keys that are in none."""
    groups = {group: ", ".join(options_of(group)) for group in GROUPS}
    keys = {
        "sections": ", ".join(section for section in SECTIONS if "." not in section),
        "others": ", ".join(key for key in SETTINGS if "." not in key),
    }
    return f"groups, as GROUP=OPTION:\n{_columns(groups)}\n\nkeys, as SECTION.KEY=VALUE:\n{_columns(keys)}"


def key_help(key: str) -> str:
    setting = SETTINGS[key]
    facts = {
        "default": _default_of(key),
        "type": _TYPES[types_of_keys()[key]],
        "range": setting.rule.wanted if setting.rule else "",
        "set by": "; ".join(_options_that_set(key)),
        "on a resume": _ON_RESUME[setting.affects],
    }
    meaning = _wrapped(f"{_plain(setting.help)}.", "  ")
    return f"{key}\n{meaning}\n\n{_columns({label: fact for label, fact in facts.items() if fact})}"


def keys_help(prefix: str) -> str:
    """Each key that starts with `prefix`, with its default and its meaning."""
    defaults = default_values()
    keys = [key for key in SETTINGS if key.startswith(prefix)]
    rows = {f"{key}={shown(defaults[key]) or 'null'}": _plain(SETTINGS[key].help) for key in keys}
    return f"keys, with their defaults:\n{_columns(rows)}\n\n`halfstep help KEY` gives a key's range and more."


def group_help(group: str) -> str:
    default = default_options()[group] or "none"
    rows = {f"{group}={option}": _description_of(group, option) for option in options_of(group)}
    return f"options (default: {default}):\n{_columns(rows)}\n\n`halfstep help {group}=OPTION` shows what one sets."


def option_help(group: str, option: str) -> str:
    if option not in options_of(group):
        raise UserError(no_such_option(group, option))
    return _file_of(group, option).removeprefix(_GLOBAL).strip()


def _default_of(key: str) -> str:
    value = shown(default_values()[key])
    declared = SETTINGS[key].default
    if not value:
        return "unset"
    if declared is None:
        return f"{value}, which follows from the recipe"
    if interpolation := re.fullmatch(r"\$\{(.+)\}", str(declared)):
        return f"{value}, which follows {interpolation[1]}"
    return value


def _options_that_set(key: str) -> list[str]:
    """One entry for each group that has any, such as `recipe=a1, a2`."""
    entries = []
    for group in GROUPS:
        options = [option for option in options_of(group) if key in _keys_set_by(group, option)]
        if options == options_of(group):
            entries.append(f"every {group}= option")
        elif options:
            entries.append(f"{group}={', '.join(options)}")
    return entries


def _keys_set_by(group: str, option: str) -> list[str]:
    text = _file_of(group, option)
    return list(flatten(yaml.safe_load(text), "" if text.startswith(_GLOBAL) else f"{group}."))


def _description_of(group: str, option: str) -> str:
    """The comment that opens the option's file."""
    lines = _file_of(group, option).removeprefix(_GLOBAL).strip().splitlines()
    comments = itertools.takewhile(lambda line: line.startswith("#"), lines)
    return " ".join(line.lstrip("# ") for line in comments)


def _file_of(group: str, option: str) -> str:
    return (CONFIGS / group / f"{option}.yaml").read_text("utf-8")


def _plain(markdown: str) -> str:
    return re.sub(r"\[([^\[\]]*)\]\([^)]*\)", r"\1", markdown).replace("`", "")


def _columns(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join(_wrapped(text, f"  {label:<{width}}  ") for label, text in rows.items())


def _wrapped(text: str, lead: str) -> str:
    """`text` after `lead`, with its later lines indented as far."""
    columns = min(shutil.get_terminal_size().columns, _WIDEST)
    lines = textwrap.wrap(text, max(columns - len(lead), 20), break_long_words=False, break_on_hyphens=False)
    return (lead + f"\n{' ' * len(lead)}".join(lines)).rstrip()
