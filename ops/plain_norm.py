"""The norm kernels on an ordinary nn.BatchNorm2d, with torch's own BatchNorm wherever they do not apply."""

import copy
from typing import Any

import torch
from torch import Tensor, fx, nn

from halfstep.ops.batch_norm import checked_drop_path, normalize, suits_kernels
from halfstep.ops.runtime.memory_layout import rows_of


class FusedBatchNorm2d(nn.BatchNorm2d):
    """nn.BatchNorm2d, with all its arguments and no ReLU, for `norm_layer=`. Channels-last inputs use the kernels."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalises, as nn.BatchNorm2d does.

        Args:
            input: (N, C, H, W). The kernels take fp16, bf16 and fp32.

        Returns:
            The output, in the input's shape, type and layout.
        """
        if isinstance(input, fx.Proxy):  # torch.fx treats only torch's own layers as leaves
            tracer: Any = input.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), {})
        usable = is_plain_call(input) and _can_normalize(self, input)
        if usable and input.is_contiguous(memory_format=torch.channels_last):  # transposing would cost two more passes
            return normalize(self, with_static_shape(input), relu=False)[0]
        return super().forward(input)

    def __prepare_scriptable__(self) -> nn.Module:
        plain: Any = copy.copy(self)
        plain.__class__ = nn.BatchNorm2d
        return plain


def is_plain_call(x: object) -> bool:
    """Whether `x` is a batch of real images. Tracers, exporters and torch.func need torch's own ops."""
    if not isinstance(x, Tensor) or torch.jit.is_tracing() or torch.compiler._is_exporting_flag:
        return False
    return x.ndim == 4 and x.numel() > 0 and not torch._C._are_functorch_transforms_active()


def with_static_shape(x: Tensor) -> Tensor:
    """Has torch.compile compile each shape anew. Tracing the launchers on symbolic sizes takes many minutes."""
    if torch.compiler.is_compiling():
        torch._dynamo.mark_static(x)
    return x


def for_stock_norms(x: Tensor) -> Tensor:
    """`x` in a layout that costs torch's BatchNorm no precision.

    On a CPU it adds up a channels-last input's pixels one by one in fp32, which errs 10 to 500 times as much as its
    sums over a contiguous one. Only a 16-bit result's own rounding hides that.
    """
    is_exposed = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.contiguous() if is_exposed else x


def norm_act(
    norm: nn.BatchNorm2d,
    x: Tensor,
    residual: Tensor | None = None,
    drop_path: Tensor | None = None,
    *,
    relu: bool = True,
) -> tuple[Tensor, Tensor]:
    """`relu(drop_path * norm(x) + residual)`, once for each of two consumers."""
    if _can_normalize(norm, x) and (residual is None or (residual.shape, residual.dtype) == (x.shape, x.dtype)):
        return normalize(norm, x, residual, relu=relu, drop_path=checked_drop_path(drop_path, x, residual))
    y = norm(for_stock_norms(x))
    if drop_path is not None:
        y = y * drop_path[:, None, None, None]
    if residual is not None:
        y += residual
    y = y.relu_() if relu else y
    return y, y


def _can_normalize(norm: nn.BatchNorm2d, x: Tensor) -> bool:
    return suits_kernels(norm, x) and rows_of(x) > 1  # a single value is left for torch to refuse
