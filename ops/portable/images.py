"""The stock normalisation, in the kernel's type and layout, and a resize that needs no crop's size on the host."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops import reference


def normalize_images(
    pixels: Tensor, mean: Tensor, std: Tensor, mix: Tensor | None, dtype: torch.dtype, channels: int
) -> Tensor:
    out = reference.normalize_images(pixels, mean, std, mix).permute(0, 2, 3, 1).to(dtype)
    return F.pad(out, (0, 1)) if channels == 4 else out.contiguous()


def resize_crops(pixels: Tensor, crops: Tensor, size: int, max_side: int) -> Tensor:
    """fp32 (N, size, size, 3). Every crop's rows are read as `max_side` wide, and what lies beyond gets no weight."""
    start, height, width, hflip, vflip = crops.unbind(1)
    is_valid = (height.minimum(width) > 0) & (height.maximum(width) <= max_side)
    is_valid &= (start >= 0) & (start <= pixels.shape[0] - 3 * height * width)
    start, height, width = (values.where(is_valid, 0) for values in (start, height, width))

    row_at = F.pad(pixels, (0, 3 * max_side)).unfold(0, 3 * max_side, 1)  # by its first byte
    shortened = pixels.new_zeros((len(crops), size, max_side, 3), dtype=torch.float32)
    for row, weight in zip(*_taps(height, vflip, size, max_side), strict=True):
        rows = row_at[start[:, None] + 3 * width[:, None] * row]
        shortened.addcmul_(rows.unflatten(2, (max_side, 3)), weight[:, :, None, None])

    resized = shortened.new_zeros((len(crops), size, size, 3))
    for column, weight in zip(*_taps(width, hflip, size, max_side), strict=True):
        columns = shortened.gather(2, column[:, None, :, None].expand_as(resized))
        resized.addcmul_(columns, weight[:, None, :, None])
    return resized


def _taps(side: Tensor, flip: Tensor, size: int, max_side: int) -> tuple[Tensor, Tensor]:
    """The source pixels of each result along one axis, and their weights, as (taps, N, size). A side of 0 gives NaNs.

    As in the kernel, distances count 1 / (2 × size) of a source pixel.
    """
    side, position = side[:, None], torch.arange(size, device=side.device)
    position = torch.where(flip[:, None] != 0, size - 1 - position, position)
    peak, reach = (2 * position + 1) * side, 2 * side.clamp(min=size)
    first = (peak - reach + size).clamp(min=0) // (2 * size)
    taps = first + torch.arange(math.ceil(2 * max(max_side / size, 1)), device=side.device)[:, None, None]
    is_inside = taps < side
    weights = (reach - ((2 * taps + 1) * size - peak).abs()).clamp(min=0).where(is_inside, 0).float()
    return taps.where(is_inside, 0), weights / weights.sum(0)
