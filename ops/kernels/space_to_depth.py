# mypy: allow-untyped-defs
"""Each 2×2 block of pixels as one pixel of 16 channels, for the stem. See ops/conv/stem.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.matmul import pixel_of, rounded
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import rows_of

PIXELS, INTERPRETED_PIXELS = 256, 4096


@triton.jit(do_not_specialize=["blocks", "height", "width", "out_height", "out_width", "padding"])
def space_to_depth_kernel(
    x_ptr, out_ptr, blocks, height, width, out_height, out_width, padding,
    CHANNELS: tl.constexpr, PIXELS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None, None]
    corner, channel = tl.arange(0, 4)[None, :, None], tl.arange(0, 4)[None, None, :]
    image, y, x = pixel_of(block, out_height, out_width)
    y, x = 2 * y + corner // 2 - padding, 2 * x + corner % 2 - padding
    inside = (block < blocks) & (y >= 0) & (y < height) & (x >= 0) & (x < width) & (channel < CHANNELS)
    pointers = x_ptr + ((image.to(tl.int64) * height + y) * width + x) * CHANNELS + channel
    values = rounded(tl.load(pointers, mask=inside, other=0.0).to(tl.float32), out_ptr.dtype.element_ty)
    tl.store(out_ptr + block.to(tl.int64) * 16 + corner * 4 + channel, values, mask=block < blocks)


@opaque()
def space_to_depth(x: Tensor, padding: int, height: int, width: int, dtype: torch.dtype) -> Tensor:
    """Pads with zeros, rearranges and casts.

    Args:
        x: Float (N, C, H, W), with at most four channels: images or filters.
        padding: The pixels to add above and to the left. The other sides get what the result needs.
        height, width: The result's.
        dtype: The result's type.

    Returns:
        (N, 16, height, width). Its channels are those of the block's four pixels, line by line, each padded to four.
    """
    out = torch.empty((len(x), 16, height, width), dtype=dtype, device=x.device, memory_format=torch.channels_last)
    pixels = INTERPRETED_PIXELS if backend_of("conv", x.device) == "triton-interpreter" else PIXELS
    launch(
        space_to_depth_kernel, (triton.cdiv(rows_of(out), pixels),), x.device,
        x, out, rows_of(out), *x.shape[2:], height, width, padding,
        CHANNELS=x.shape[1], PIXELS=pixels, num_warps=8, maxnreg=128,
    )  # fmt: skip
    return out
