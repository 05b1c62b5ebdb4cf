"""apex as a benchmark baseline. Its loss is called directly, so that its time excludes our adapter's checks."""

import torch
from torch import Tensor

from halfstep.ops.apex import IGNORE_INDEX, require_apex
from halfstep.scripts.bench.timing import Unavailable

DEVICE_TYPE = "cuda"  # its extensions refuse any other tensor


def why_unavailable(device_type: str) -> str | None:
    try:
        require_apex()
    except ImportError:
        return "not installed"
    return None if device_type == DEVICE_TYPE else "needs a GPU"


def require(device: torch.device) -> None:
    if reason := why_unavailable(device.type):
        raise Unavailable(reason)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    from apex.contrib.xentropy import SoftmaxCrossEntropyLoss

    half = logits.dtype == torch.float16
    return SoftmaxCrossEntropyLoss.apply(logits if half else logits.float(), labels, 0.0, IGNORE_INDEX, half).mean()
