"""A trained network whose outputs a run learns from."""

import torch
from torch import Tensor, nn

from halfstep.data.crop_buffer import CropBuffer
from halfstep.engine.config import Config
from halfstep.engine.train_step.normalizer import Normalizer
from halfstep.engine.train_step.opset import OpSet


class Teacher:
    """It is no nn.Module, so that the student's mode, DDP and checkpoints never reach it."""

    def __init__(self, model: nn.Module, ops: OpSet, config: Config, description: str) -> None:
        """`ops` are the teacher's own, as are the mean and deviation in `config`."""
        self._model = model.to(ops.device).eval().requires_grad_(False)
        self._ops, self._normalize = ops, Normalizer(ops, config.data)
        self.description = description  # for the run's header
        self.weight, self.temperature = config.distill.weight, config.distill.temperature

    def fit_kernels(self, image_size: int) -> None:
        self._ops.use_kernels(self._model, image_size)

    @torch.no_grad()
    def __call__(self, pixels: Tensor | CropBuffer, mix: Tensor | None = None) -> Tensor:
        """Its logits for the student's own batch, mixed in the same way. Call it under the step's autocast."""
        return self._model(self._normalize(pixels, mix))
