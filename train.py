"""Trains or evaluates one model: `python train.py [FILE.yaml] KEY=VALUE...`, or the same under torchrun."""

import argparse
import os
import sys
import tempfile

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from halfstep.engine.config.cli import job_config, plain_errors, register_with_hydra, say_how_to_resume
from halfstep.engine.config.overrides import as_override, with_files_read
from halfstep.engine.dispatch import run_job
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


@plain_errors()
def main() -> None:
    # From Python 3.14 on argparse checks help texts as they are added, and one of Hydra 1.3's is not a string.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    arguments = with_files_read([word for word in sys.argv[1:] if word != "--dry-run"])
    if "--dry-run" not in sys.argv:
        sys.argv[1:] = arguments
        train()
        return
    with tempfile.TemporaryDirectory() as scratch:  # for the file that Hydra writes about a sweep
        at = next((place for place, word in enumerate(arguments) if "=" in word), len(arguments))
        sys.argv[1:] = [*arguments[:at], "run.dry=true", as_override("hydra.sweep.dir", scratch), *arguments[at:]]
        train()


if __name__ == "__main__":
    main()
