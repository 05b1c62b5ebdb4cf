"""Mixed precision on any device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


@contextmanager
def autocast(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """torch.autocast, which stays fast on a CPU that has no fast arithmetic in `dtype`."""
    if dtype == torch.float32:
        yield
    elif device.type == "meta":  # where steps are traced; torch.autocast does not know it
        with _RoundedProducts(dtype, computed_in=dtype):
            yield
    elif is_emulated(device, dtype):
        with torch.autocast(device.type, dtype), _RoundedProducts(dtype, computed_in=torch.float32):
            yield
    else:
        with torch.autocast(device.type, dtype):
            yield


def is_emulated(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype == torch.float32:
        return False
    # Even with AVX512-FP16, oneDNN's fp16 gradients are far slower than fp32's.
    is_native = dtype == torch.bfloat16 and torch.backends.mkldnn.is_available()
    return not (is_native and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class _RoundedProducts(TorchFunctionMode):
    """Rounds the operands and the result of each convolution and linear layer to `dtype`.

    Computed in fp32, this is what tensor cores do.
    Backward rounds at the same places, so overflow, underflow and the need for loss scaling are all real.
    """

    def __init__(self, dtype: torch.dtype, computed_in: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.computed_in = computed_in

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not F.conv2d and func is not F.linear:
            return func(*args, **(kwargs or {}))
        operands = [arg.to(self.dtype).to(self.computed_in) if isinstance(arg, torch.Tensor) else arg for arg in args]
        with torch.autocast("cpu", enabled=False):
            return func(*operands, **(kwargs or {})).to(self.dtype)
