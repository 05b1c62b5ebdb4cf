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
from halfstep.engine.config.overrides import DRY_RUN, as_override, for_hydra, key_of, with_override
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
    if mode == "eval" and arguments and _names_weights(arguments[0]):
        weights, *arguments = arguments
        arguments = _with_implied(arguments, as_override("model.weights", weights), f"halfstep eval {weights}")
    if mode:
        arguments = _with_implied(arguments, f"mode={mode}", f"halfstep {mode}")
    with ExitStack() as stack:
        if DRY_RUN in arguments:  # which must not keep even the file that Hydra writes about a sweep
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            arguments = with_override(arguments, as_override("hydra.sweep.dir", scratch))
        sys.argv[1:] = for_hydra(arguments)
        train()


def _names_weights(word: str) -> bool:
    """A path may look like an override, as ~/best.pt and runs/lr=0.1 do."""
    if word.lower().endswith((".yaml", ".yml")) or word.startswith("-"):
        return False
    return "=" not in word or os.path.exists(os.path.expanduser(word))


def _with_implied(arguments: list[str], override: str, command: str) -> list[str]:
    """Adds an override that `command` stands for. Hydra would let a later one for the same key win in silence."""
    for word in arguments:
        if key_of(word) == key_of(override) and word != override:
            raise UserError(f"`{command}` sets {key_of(override)}, so {word} does not go with it. Leave one out.")
    return with_override(arguments, override)


if __name__ == "__main__":
    from halfstep.__main__ import main as run_command

    run_command()
