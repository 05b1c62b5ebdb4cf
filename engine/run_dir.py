"""The folder that a run writes to."""

import itertools
import time
from pathlib import Path

from omegaconf import OmegaConf

from engine.config import Config
from engine.errors import UserError
from engine.files import write_text


def create_run_dir(config: Config) -> Path:
    """Makes the run's folder, records it in `config`, and saves `config` there."""
    try:
        folder = Path(config.run.dir).expanduser() if config.run.dir else _claim_new_folder(config)
        (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {error.filename}: {error.strerror}. Choose another run.dir.") from error
    if any((folder / "checkpoints").glob("*.pt")):
        raise UserError(f"{folder} already holds a run's checkpoints. Choose another run.dir, or move that one away.")
    config.run.dir = str(folder)
    write_text(folder / "config.yaml", OmegaConf.to_yaml(OmegaConf.structured(config)))
    return folder


def _claim_new_folder(config: Config) -> Path:
    choices = set(vars(config.ops).values())
    path = "apex" if "apex" in choices else choices.pop() if len(choices) == 1 else "mixed"
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{config.model.name}_{config.precision.name}_{path}"
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = Path("runs", name if attempt == 1 else f"{name}_{attempt}")
        try:
            folder.mkdir()  # atomic, so of two jobs that start in one second only one gets each name
        except FileExistsError:
            continue
        return folder
    raise AssertionError
