"""`halfstep help [NAME]`: explains a command, a key, a section or a group."""

import argparse
import difflib

from halfstep.engine.config.cli import GROUPS, guesses_for
from halfstep.engine.config.help import SECTIONS, group_help, key_help, keys_help, option_help
from halfstep.engine.config.keys import SETTINGS
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.commands import COMMANDS, MODES, overview, run_script


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="halfstep help", description="Explains a command or a setting.")
    parser.add_argument(
        "topic",
        nargs="?",
        metavar="NAME",
        help="a command (pack), a key (data.root), a section (optim), a group (recipe), one of its options "
        "(recipe=a2), or `all` for every key",
    )
    topic = parser.parse_args(argv).topic
    if topic in COMMANDS and topic not in MODES:
        return run_script(topic, ["--help"])
    print("\n\n".join(_pages(topic)) if topic else overview())
    return 0


def _pages(topic: str) -> list[str]:
    """One name may have two: `train` is a command and a section, and `data` is a group and a section."""
    name, _, option = topic.partition("=")
    if name == "all":
        return [keys_help("")]
    if name in SETTINGS:
        return [key_help(name)]
    if name in GROUPS and option:
        return [option_help(name, option)]
    pages = []
    if name in MODES:
        pages.append(MODES[name])
    if name in GROUPS:
        pages.append(group_help(name))
    if name in SECTIONS:
        pages.append(keys_help(f"{name}."))
    if not pages:
        raise _unknown_topic(name)
    return pages


def _unknown_topic(name: str) -> UserError:
    near = difflib.get_close_matches(name, {*COMMANDS, *SECTIONS, *GROUPS}, n=1, cutoff=0.8)
    guesses = near or guesses_for(name)
    hint = f"Did you mean {' or '.join(guesses)}?" if guesses else "`halfstep help` lists them."
    return UserError(f"there is no command or setting '{name}'. {hint}")
