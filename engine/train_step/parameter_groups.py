"""Which parameters get which weight decay and share of the rate."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from halfstep.engine.config import OptimConfig
from halfstep.engine.runtime.errors import UserError

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def parameter_groups(
    model: nn.Module, optim: OptimConfig, classifier_keys: Collection[str] = ()
) -> list[dict[str, Any]]:
    """Convolutions and classifier, then norms. Checkpoints number the parameters in this order.

    The classifier and its bias come last among the former, so they keep their numbers in groups of their own. Without
    `classifier_keys`, the classifier is the last linear layer.
    """
    norms = dict.fromkeys(p for module in model.modules() if isinstance(module, _NORMS) for p in module.parameters())
    others = [parameter for parameter in model.parameters() if parameter not in norms]
    classifier = {parameter for name, parameter in model.named_parameters() if name in classifier_keys}
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if linears and not classifier:
        classifier = set(linears[-1].parameters())
    if optim.backbone_lr_factor != 1 and not classifier:
        raise UserError("optim.backbone_lr_factor takes the last nn.Linear as the classifier, and the model has none.")

    groups: dict[tuple[bool, float, float], list[Tensor]] = {}
    for parameter in [*others, *norms]:
        if parameter in norms:
            decay = optim.norm_weight_decay
        else:
            decay = optim.weight_decay if parameter.ndim > 1 else optim.bias_weight_decay
        lr_factor = 1 if parameter in classifier else optim.backbone_lr_factor
        groups.setdefault((parameter in norms, decay, lr_factor), []).append(parameter)
    # Every optimizer multiplies its decay by the rate. A decoupled one is to follow only the schedule.
    divisor = optim.lr if optim.decoupled_decay and optim.lr else 1
    return [
        {"params": params, "weight_decay": decay / divisor, "lr_factor": lr_factor}
        for (_, decay, lr_factor), params in groups.items()
    ]
