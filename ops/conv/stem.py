"""The stem on fused ops: its convolution, and its norm with the pool."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.conv.bottleneck import Fork, can_skip, is_hooked
from halfstep.ops.conv.conv_norm import BlockOutput, has_kernels
from halfstep.ops.max_pool import norm_and_pool


def first_convolution(conv: nn.Conv2d, images: Tensor) -> Tensor:
    """A 7×7 convolution of stride 2 and padding 3, as a 4×4 one of stride 1 over blocks of 2×2 pixels.

    The sums are the same, but tensor cores get 16 channels in place of 3 or 4. The portable form is the layer itself.

    Args:
        conv: From at most four channels, with no bias.
        images: (N, 3 or 4, H, W).

    Returns:
        (N, O, H / 2, W / 2), rounded up.
    """
    is_usual = (conv.weight.shape[2:], conv.stride, conv.padding, conv.bias) == ((7, 7), (2, 2), (3, 3), None)
    if not (is_usual and has_kernels(images) and images.shape[1:-2] in ((3,), (4,))) or is_hooked(conv):
        return conv(images)
    height, width = (-(-size // 2) + 3 for size in images.shape[2:])
    # The weight gets a line of zeros to make it 8×8, so the images get one more than the layer's own three.
    blocks = _SpaceToDepth.apply(images, 4, height, width, images.dtype)
    return F.conv2d(blocks, _SpaceToDepth.apply(conv.weight, 1, 4, 4, images.dtype))


def norm_relu_pool(norm: Any, pool: Any, x: Tensor, fused: bool) -> Fork | BlockOutput:
    """The portable form is the layers themselves."""
    if not (can_skip(x, 1, norm, pool) and norm.relu):
        return pool(norm(x), fork=True)
    first, second = norm_and_pool(norm, x) if fused and has_kernels(x) else pool(norm(x), fork=True)
    return BlockOutput(first, second=second)


class _SpaceToDepth(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, padding: int, height: int, width: int, dtype: torch.dtype) -> Tensor:
        from halfstep.ops.kernels.space_to_depth import space_to_depth

        ctx.shape, ctx.dtype, ctx.padding = x.shape, x.dtype, padding
        return space_to_depth(x, padding, height, width, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (_, channels, height, width), padding = ctx.shape, ctx.padding
        corners = grad.unflatten(1, (2, 2, 4)).permute(0, 3, 4, 1, 5, 2)  # N, C, y, corner's y, x, corner's x
        pixels = corners.flatten(4).flatten(2, 3)[:, :channels, padding : padding + height, padding : padding + width]
        return pixels.to(ctx.dtype, memory_format=torch.channels_last), None, None, None, None
