"""The logits in what a model returns: a tensor, a tuple that starts with one, or a mapping with `logits`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from halfstep.engine.runtime.errors import UserError

AUXILIARY_WEIGHT = 0.3  # of each auxiliary head's loss, as in GoogLeNet


def logits_of(output: Any) -> Tensor:
    logits = output
    if isinstance(output, Mapping):
        logits = output.get("logits")
    elif isinstance(output, tuple | list) and output:
        logits = output[0]
    if not isinstance(logits, Tensor):
        raise UserError(
            "the model must give its logits as a tensor, first in a tuple, or under the key `logits`. "
            f"The {type(output).__name__} that it gives has none there."
        )
    return logits


def auxiliary_logits_of(output: Any) -> list[Tensor]:
    """The other tensors of the logits' shape. Where they have names, only those with `aux` in the name."""
    logits = logits_of(output)
    if hasattr(output, "_asdict"):
        output = output._asdict()
    if isinstance(output, Mapping):
        others = [value for name, value in output.items() if "aux" in name]
    else:
        others = [] if output is logits else list(output[1:])
    return [each for each in tree_leaves(others) if isinstance(each, Tensor) and each.shape == logits.shape]
