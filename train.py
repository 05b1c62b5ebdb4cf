"""Trains or evaluates one model: `halfstep train` and `halfstep eval`. `python train.py` is `halfstep`."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from halfstep.engine.config.cli import job_config, plain_errors, register_with_hydra, say_how_to_resume
from halfstep.engine.config.overrides import DRY_RUN, as_override, for_hydra, key_of, words_and_flags
from halfstep.engine.dispatch import run_job
from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.sweep import Sweep

register_with_hydra()


@hydra.main(config_path="pkg://halfstep.configs", config_name="config", version_base="1.3")
def train(settings: DictConfig) -> None:
    with plain_errors():  # needed here too, or Hydra would add a line of its own
        if Sweep.current:
            Sweep.current.run_job(settings)
        else:
            _run_alone(settings)


def _run_alone(settings: DictConfig) -> None:
    hydra_settings = HydraConfig.get()
    hydras_folder = None if hydra_settings.run.dir == "." else hydra_settings.runtime.output_dir
    ending = run_job(job_config(settings, settings.run.dir or hydras_folder), hydra_settings.overrides.task)
    if ending.folder and ending.result is None:
        say_how_to_resume(f"run.dir={os.path.abspath(ending.folder) if hydra_settings.job.chdir else ending.folder}")
        sys.exit(128 + ending.signal if ending.signal else 0)


def main(arguments: list[str], mode: str | None = None) -> None:
    """`mode` is the command that came before the arguments, `train` or `eval`, if one did."""
    # From Python 3.14 on argparse checks help texts as they are added, and one of Hydra 1.3's is not a string.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    words, flags = words_and_flags(arguments)
    paths = [word for word in words if _is_path(word)]
    if mode == "eval" and paths:
        weights = paths.pop(0)
        words.remove(weights)
        words = _with_implied(words, as_override("model.weights", weights), f"halfstep eval {weights}")
    if stray := next((path for path in paths if "=" not in path and os.path.exists(path)), None):
        advice = "For several, use --multirun model.weights=A,B" if mode == "eval" else "To resume, give run.dir=FOLDER"
        raise UserError(f"'{stray}' is not a KEY=VALUE or a .yaml file. {advice}.")
    if mode:
        words = _with_implied(words, f"mode={mode}", f"halfstep {mode}")
    with ExitStack() as stack:
        if DRY_RUN in flags:  # which must not keep even the file that Hydra writes about a sweep
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            words.insert(0, as_override("hydra.sweep.dir", scratch))
        sys.argv[1:] = for_hydra([*words, *flags])
        train()


def _is_path(word: str) -> bool:
    """It may look like an override, as ~/best.pt and runs/lr=0.1 do."""
    if word.lower().endswith((".yaml", ".yml")) or (word.startswith("~") and "/" not in word):
        return False
    return "=" not in word or os.path.exists(os.path.expanduser(word))


def _with_implied(arguments: list[str], override: str, command: str) -> list[str]:
    """Adds an override that `command` stands for. Hydra would let a later one for the same key win in silence."""
    for word in arguments:
        if key_of(word) == key_of(override) and word != override:
            raise UserError(f"`{command}` sets {key_of(override)}, so {word} does not go with it. Leave one out.")
    return [override, *arguments]


if __name__ == "__main__":
    from halfstep.__main__ import main as run_command

    run_command()
