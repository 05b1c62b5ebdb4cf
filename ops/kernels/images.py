# mypy: allow-untyped-defs
"""uint8 pixels to normalised ones of three or four channels, resized and mixed if asked, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.launch import launch


@triton.jit
def normalize_images_kernel(
    pixels_ptr, out_ptr, mean_ptr, std_ptr, mix_ptr, count, area, width,
    CHANNELS: tl.constexpr, PIXELS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * PIXELS
    remaining = tl.minimum(count - first, PIXELS).to(tl.int32)
    # Three bytes a pixel suit no vector load, so the block is read as plain bytes and rearranged on the chip.
    index = tl.arange(0, 4 * PIXELS)
    inside = index < remaining * 3
    levels = _spread(tl.load(pixels_ptr + first * 3 + index, mask=inside, other=0), index, CHANNELS)
    if mix_ptr is not None:
        wraps = first * 3 + index < area * 3  # the first image's partner is the last
        before = tl.load(pixels_ptr + (first - area) * 3 + index, mask=inside & ~wraps, other=0)
        before |= tl.load(pixels_ptr + (first - area + count) * 3 + index, mask=inside & wraps, other=0)
        place = ((first % area).to(tl.int32) + index // CHANNELS) % area
        share = _own_share(mix_ptr, place % width, place // width)
        levels = share * levels + (1 - share) * _spread(before, index, CHANNELS)
    _store_normalized(out_ptr, levels, mean_ptr, std_ptr, first, remaining, CHANNELS, PIXELS)


@triton.jit(do_not_specialize=["length"])  # it differs from batch to batch
def resize_and_normalize_kernel(
    pixels_ptr, crops_ptr, out_ptr, mean_ptr, std_ptr, mix_ptr, length, images, max_side,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, PIXELS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * PIXELS
    remaining = tl.minimum(tl.cast(images, tl.int64) * (SIZE * SIZE) - first, PIXELS).to(tl.int32)
    # Lanes past the end repeat the last pixel, so that only the store needs a mask for them.
    place = (first % (SIZE * SIZE)).to(tl.int32) + tl.minimum(tl.arange(0, PIXELS), remaining - 1)
    image = (first // (SIZE * SIZE)).to(tl.int32) + place // (SIZE * SIZE)
    x, y = place % SIZE, place // SIZE % SIZE
    levels = _resampled(pixels_ptr, crops_ptr + image * 5, length, max_side, x, y, SIZE)
    if mix_ptr is not None:
        partner = tl.where(image == 0, images - 1, image - 1)
        before = _resampled(pixels_ptr, crops_ptr + partner * 5, length, max_side, x, y, SIZE)
        share = _own_share(mix_ptr, x, y)[:, None, None]
        levels = share * levels + (1 - share) * before
    levels = tl.reshape(levels, [4 * PIXELS])
    if CHANNELS == 3:
        index = tl.minimum(tl.arange(0, 4 * PIXELS), 3 * PIXELS - 1)
        levels = tl.gather(levels, index // 3 * 4 + index % 3, 0)
    _store_normalized(out_ptr, levels, mean_ptr, std_ptr, first, remaining, CHANNELS, PIXELS)


@triton.jit
def _resampled(pixels_ptr, crop_ptr, length, max_side, x, y, SIZE: tl.constexpr):
    """Pixel (x, y) of each lane's crop, resized and flipped: red, green, blue and zero, as (PIXELS, 2, 2)."""
    start, height, width = tl.load(crop_ptr), tl.load(crop_ptr + 1), tl.load(crop_ptr + 2)
    is_valid = (tl.minimum(height, width) > 0) & (tl.maximum(height, width) <= max_side)
    is_valid &= (start >= 0) & (start <= length - 3 * height * width)
    height, width = tl.where(is_valid, height, 0).to(tl.int32), tl.where(is_valid, width, 0).to(tl.int32)
    left, left_offset, reach_x = _first_tap(tl.where(tl.load(crop_ptr + 3) != 0, SIZE - 1 - x, x), width, SIZE)
    top, top_offset, reach_y = _first_tap(tl.where(tl.load(crop_ptr + 4) != 0, SIZE - 1 - y, y), height, SIZE)
    columns = (tl.max(reach_x) + SIZE - 1) // SIZE
    rows = (tl.max(reach_y) + SIZE - 1) // SIZE

    zero = tl.zeros(x.shape, tl.float32)
    red, green, blue, total = zero, zero, zero, zero
    for row in range(rows):
        row_weight = _tap_weight(top_offset + 2 * SIZE * row, reach_y, top + row < height)
        row_ptr = pixels_ptr + start + ((top + row).to(tl.int64) * width + left) * 3
        for column in range(columns):
            weight = row_weight * _tap_weight(left_offset + 2 * SIZE * column, reach_x, left + column < width)
            tap_ptr, counts = row_ptr + 3 * column, weight > 0
            red += weight * tl.load(tap_ptr, mask=counts, other=0).to(tl.float32)
            green += weight * tl.load(tap_ptr + 1, mask=counts, other=0).to(tl.float32)
            blue += weight * tl.load(tap_ptr + 2, mask=counts, other=0).to(tl.float32)
            total += weight
    scale = 1 / tl.where(is_valid, total, float("nan"))
    return tl.join(tl.join(red * scale, blue * scale), tl.join(green * scale, zero))


@triton.jit
def _first_tap(position, side, SIZE: tl.constexpr):
    """Along one axis: the first source pixel under the triangle filter, its offset from the peak, and the half-width.

    The last two count 1 / (2 × SIZE) of a source pixel, which makes every weight an exact integer.
    """
    peak, reach = (2 * position + 1) * side, 2 * tl.maximum(side, SIZE)
    tap = tl.maximum(peak - reach + SIZE, 0) // (2 * SIZE)
    return tap, (2 * tap + 1) * SIZE - peak, reach


@triton.jit
def _tap_weight(offset, reach, is_inside):
    return tl.where(is_inside, tl.maximum(reach - tl.abs(offset), 0), 0).to(tl.float32)


@triton.jit
def _own_share(mix_ptr, x, y):
    """How much of pixel (x, y) an image keeps when it is mixed."""
    x, y = x.to(tl.float32), y.to(tl.float32)
    in_box = (x >= tl.load(mix_ptr + 1)) & (y >= tl.load(mix_ptr + 2))
    in_box &= (x < tl.load(mix_ptr + 3)) & (y < tl.load(mix_ptr + 4))
    return tl.where(in_box, 0.0, tl.load(mix_ptr))


@triton.jit
def _store_normalized(
    out_ptr, levels, mean_ptr, std_ptr, first, remaining, CHANNELS: tl.constexpr, PIXELS: tl.constexpr
):
    """Writes `remaining` of the batch's pixels, from number `first` on. `levels` has CHANNELS values for each."""
    index = tl.arange(0, 4 * PIXELS)
    channel = index % CHANNELS
    mean = _by_channel(channel, tl.load(mean_ptr), tl.load(mean_ptr + 1), tl.load(mean_ptr + 2))
    scale = _by_channel(channel, 1 / tl.load(std_ptr), 1 / tl.load(std_ptr + 1), 1 / tl.load(std_ptr + 2))
    tl.store(out_ptr + first * CHANNELS + index, (levels - mean) * scale, mask=index < remaining * CHANNELS)


@triton.jit
def _spread(levels, index, CHANNELS: tl.constexpr):
    if CHANNELS == 4:
        levels = tl.gather(levels, index // 4 * 3 + index % 4, 0)
    return levels.to(tl.float32)


@triton.jit
def _by_channel(channel, red, green, blue):
    return tl.where(channel == 0, red, tl.where(channel == 1, green, tl.where(channel == 2, blue, 0.0)))


@opaque(pixels=Tensor.contiguous)
def normalize_images(
    pixels: Tensor, mean: Tensor, std: Tensor, mix: Tensor | None, dtype: torch.dtype, channels: int
) -> Tensor:
    """Computes `(pixels - mean) / std`.

    Args:
        pixels: uint8 (N, H, W, 3).
        mean, std: fp32 (3,), in grey levels.
        mix: fp32 (5,), as in `ops.normalize_images`, or None.
        dtype: The result's type.
        channels: 3, or 4 for a last channel of zeros.

    Returns:
        (N, H, W, channels).
    """
    images, height, width, _ = pixels.shape
    out, count = pixels.new_empty((images, height, width, channels), dtype=dtype), images * height * width
    block = _block_size(1024, count, pixels.device)
    launch(
        normalize_images_kernel, (-(-count // block),), pixels.device,
        pixels, out, mean, std, mix, count, height * width, width,
        CHANNELS=channels, PIXELS=block, num_warps=4, maxnreg=255,
    )  # fmt: skip
    return out


@opaque(crops=Tensor.contiguous)
def resize_and_normalize(
    pixels: Tensor, crops: Tensor, size: int, max_side: int,
    mean: Tensor, std: Tensor, mix: Tensor | None, dtype: torch.dtype, channels: int,
) -> Tensor:  # fmt: skip
    """Resizes and flips each crop, and computes `(resized - mean) / std`.

    Args:
        pixels: uint8 (bytes,).
        crops: int64 (N, 5), as in `ops.resize_and_normalize`.
        size: The side of the result.
        max_side: The longest side that a crop may have.
        mean, std, mix, dtype, channels: As in `normalize_images`.

    Returns:
        (N, size, size, channels).
    """
    images = len(crops)
    out, count = pixels.new_empty((images, size, size, channels), dtype=dtype), images * size * size
    block = _block_size(256, count, pixels.device)
    launch(
        resize_and_normalize_kernel, (-(-count // block),), pixels.device,
        pixels, crops, out, mean, std, mix, pixels.shape[0], images, max_side,
        SIZE=size, CHANNELS=channels, PIXELS=block, num_warps=4, maxnreg=255,
    )  # fmt: skip
    return out


def _block_size(on_a_gpu: int, pixels: int, device: torch.device) -> int:
    """The interpreter's time goes by the number of programs, so there a batch that needs many gets larger ones."""
    is_interpreted = backend_of("input", device) == "triton-interpreter"
    return min(triton.next_power_of_2(pixels), 2**14) if is_interpreted and pixels > 8 * on_a_gpu else on_a_gpu
