"""The `halfstep` command: `halfstep KEY=VALUE...` trains, and `halfstep COMMAND ...` does the rest."""

import importlib
import sys
from pathlib import Path

COMMANDS = ("bench", "check-data", "doctor", "export", "pack", "parity", "predict")


def main() -> None:
    # As under `python train.py`, the project's folders are top-level packages.
    sys.path.insert(0, str(Path(__file__).parent))
    from engine.cli import plain_errors

    command, *arguments = sys.argv[1:] or [""]
    if command in COMMANDS:
        with plain_errors():
            sys.exit(importlib.import_module(f"scripts.{command.replace('-', '_')}").main(arguments))
    if command and "=" not in command and command[0] not in "-~":
        sys.exit(f"error: '{command}' is neither KEY=VALUE nor a command ({', '.join(COMMANDS)}). See halfstep --help.")
    importlib.import_module("train").main()


if __name__ == "__main__":
    main()
