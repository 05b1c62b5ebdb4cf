"""Builds the network that a config names, with random weights."""

from torch import nn

from halfstep.engine.config import ModelConfig
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.opset import OpSet
from halfstep.models import build_model, timm_models
from halfstep.models.initialisation import INITIALISATIONS
from halfstep.models.resnet import zero_residuals


def build_network(chosen: ModelConfig, num_classes: int, size: int, ops: OpSet) -> nn.Module:
    if chosen.name == "timm":
        return timm_network(chosen, num_classes, size)
    return build_model(
        chosen.architecture,
        num_classes,
        norm=ops.norm_layer(),
        pool=ops.pool_layer(),
        zero_init_residual=chosen.zero_init_residual,
        init=chosen.init,
    )


def timm_network(chosen: ModelConfig, num_classes: int, size: int) -> nn.Module:
    """A ResNet starts as ours would, so that a recipe means the same for both. Any other model starts as in timm."""
    is_resnet = timm_models.is_resnet(chosen.architecture)
    options: dict[str, object] = {"zero_init_last": False} if is_resnet else {}
    if chosen.drop_path:
        options["drop_path_rate"] = chosen.drop_path
    try:
        model = timm_models.build(chosen.architecture, num_classes, size, **options)
    except (AssertionError, TypeError, ValueError, RuntimeError) as error:
        with_drop_path = f" with model.drop_path={chosen.drop_path}" if chosen.drop_path else ""
        raise UserError(f"timm cannot build {chosen.arch} for {size} px{with_drop_path}: {error}") from error
    if is_resnet:
        for layer in model.modules():
            INITIALISATIONS[chosen.init](layer)
        if chosen.zero_init_residual:
            zero_residuals(model)
    return model
