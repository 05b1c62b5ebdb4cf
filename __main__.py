"""The `halfstep` command. It imports only the command that is asked for, since most of them load torch."""

import argparse
import difflib
import importlib
import sys

from halfstep.engine.config.cli import plain_errors
from halfstep.engine.config.overrides import is_override
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.commands import COMMANDS, MODES, overview, run_script

__version__ = "0.1.0"


@plain_errors()
def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[0].startswith("-") or is_override(arguments[0]):
        _run_job(None, arguments)
        return
    command, *arguments = arguments
    if command in MODES:
        _run_job(command, arguments)
    elif command in COMMANDS:
        sys.exit(run_script(command, arguments))
    else:
        raise _unknown_command(command)


def _run_job(mode: str | None, arguments: list[str]) -> None:
    """Answers --help and --version, which Hydra would answer with its own. Every other argument is Hydra's."""
    parser = argparse.ArgumentParser(prog="halfstep", add_help=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--version", action="version", version=f"halfstep {__version__}")
    flags, arguments = parser.parse_known_args(arguments)
    if flags.help:
        print(MODES[mode] if mode else overview())
    else:
        importlib.import_module("halfstep.train").main(arguments, mode)


def _unknown_command(word: str) -> UserError:
    guesses = difflib.get_close_matches(word.lower(), [*COMMANDS, "--version"], n=1)
    hint = f"Did you mean {guesses[0]}?" if guesses else "`halfstep --help` lists the commands."
    return UserError(f"'{word}' is not a command, a KEY=VALUE or a .yaml file. {hint}")


if __name__ == "__main__":
    main()
