"""The logits in what a model returns. docs/reference/python.md lists the forms."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from halfstep.engine.runtime.errors import UserError

AUXILIARY_WEIGHT = 0.3  # of each auxiliary head's loss, as in GoogLeNet


def logits_of(output: Any) -> Tensor:
    first = output[0] if isinstance(output, tuple | list) and output else output
    logits = _by_name(output).get("logits", first)
    if not isinstance(logits, Tensor):
        raise UserError(
            "the model must give its logits as a tensor, first in a tuple, or under the name `logits`. "
            f"The {type(output).__name__} that it gives has none there."
        )
    return logits


def auxiliary_logits_of(output: Any) -> list[Tensor]:
    """The other tensors of the logits' shape. Where they have names, only those with `aux` in the name."""
    if isinstance(output, Tensor):
        return []
    named, shape = _by_name(output), logits_of(output).shape
    others = [value for name, value in named.items() if "aux" in name] if named else output[1:]
    return [each for each in tree_leaves(others) if isinstance(each, Tensor) and each.shape == shape]


def _by_name(output: Any) -> Mapping[str, Any]:
    if isinstance(output, Tensor):
        return {}
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return dict(zip(output._fields, output, strict=True))
    return getattr(output, "__dict__", {})
