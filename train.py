"""Trains or evaluates one model: `python train.py KEY=VALUE...`, or the same under torchrun."""

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from halfstep.engine.config.cli import job_config, plain_errors, register_with_hydra

register_with_hydra()


@hydra.main(config_path="pkg://halfstep.configs", config_name="config", version_base="1.3")
@plain_errors()  # needed here too, or Hydra would add a line of its own
def train(settings: DictConfig) -> None:
    config = job_config(settings)

    # Imported after the config is checked, so that a typo does not wait for torch to load.
    if config.mode == "eval":
        from halfstep.engine.evaluation import evaluate

        evaluate(config, HydraConfig.get().overrides.task)
    else:
        from halfstep.engine.training.run import run

        run(config)


@plain_errors()
def main() -> None:
    train()


if __name__ == "__main__":
    main()
