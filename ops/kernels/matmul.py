# mypy: allow-untyped-defs
"""What the convolution kernels share: a channels-last tensor is a matrix of (pixels, channels), so a 1×1 convolution
is a matrix product, and its weight's gradient is a sum of outer products over the pixels.

Operands are 16 bits wide and sums are fp32. Channel counts are multiples of 16, so every access moves 16 bytes.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.tiles import INTERPRETED, Tiles, multiprocessors

_INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)
# A sum over the pixels is split until its partial sums hold this many floats per multiprocessor: one large tile each.
PARTIAL_FLOATS = 128 * 128
MOST_SPLITS = 256
SAMPLE_ROWS = tl.constexpr(16)


@triton.jit
def dot(left, right, total):
    if _INTERPRETING:  # the interpreter would multiply bf16's bits as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total)


@triton.jit
def rounded(value, dtype: tl.constexpr):
    """For a value that later sums build on. The interpreter truncates to bf16, and that bias would add up."""
    if _INTERPRETING and dtype == tl.bfloat16:
        value = (value.to(tl.int32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True)
    return value.to(dtype)


@triton.jit
def output_tile(columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns. Programs that read the same rows are neighbours, and so share them in L2."""
    strips = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // strips) * ROWS + tl.arange(0, ROWS)
    return row, (tl.program_id(0) % strips) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def output_span(rows, span, COLUMNS: tl.constexpr):
    """This program's columns, its first row and its number of rows, in a grid of strips by spans."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.program_id(1) * span
    return column, first, tl.minimum(rows - first, span)


@triton.jit
def elements(row, column, rows, columns):
    """The offsets of a tile in a dense matrix, and which of its elements exist."""
    return row[:, None].to(tl.int64) * columns + column[None, :], (row[:, None] < rows) & (column[None, :] < columns)


@triton.jit
def pixel_of(row, height, width):
    """The image, y and x of each row."""
    line = row // width
    image = line // height
    return image, line - image * height, row - line * width


@triton.jit
def row_offsets(row, channels, layout):
    """Where each row starts, as a column. See `layout_of`."""
    if layout is None:
        offsets = row[:, None].to(tl.int64) * channels
    else:
        image, y, x = pixel_of(row[:, None], layout[0], layout[1])
        offsets = image.to(tl.int64) * layout[2] + (y * layout[3] + x * layout[4])
    return offsets


@triton.jit
def load_drop_path(drop_path_ptr, pixels, row, rows):
    """Drop path's factor for the image that each row is in."""
    return tl.load(drop_path_ptr + row // pixels, mask=row < rows, other=0.0)


@triton.jit
def _load_rows(x_ptr, layout, row, rows, channel, channels):
    pointers = x_ptr + row_offsets(row, channels, layout) + channel[None, :]
    return tl.load(pointers, mask=(row[:, None] < rows) & (channel[None, :] < channels), other=0.0)


@triton.jit
def convolution(x_ptr, layout, row, rows, inputs, weight_ptr, column, outputs, DEPTH: tl.constexpr):
    """x[row] · weight[column]ᵀ, for a weight of (outputs, inputs).

    It is computed transposed. Each thread then holds many pixels of a few channels, which suits BatchNorm.
    """
    total = tl.zeros([column.shape[0], row.shape[0]], tl.float32)
    for done in range(0, inputs, DEPTH):
        term = done + tl.arange(0, DEPTH)
        x = _load_rows(x_ptr, layout, row, rows, term, inputs)
        total = dot(_load_rows(weight_ptr, None, column, outputs, term, inputs), tl.trans(x), total)
    return tl.trans(total)


@triton.jit
def accumulate(total, x_ptr, layout, row, rows, depth, factor_ptr, column, columns, DEPTH: tl.constexpr):
    """Adds x[row] · factor[:, column], for a factor of (depth, columns)."""
    for done in range(0, depth, DEPTH):
        term = done + tl.arange(0, DEPTH)
        x = _load_rows(x_ptr, layout, row, rows, term, depth)
        total = dot(x, _load_rows(factor_ptr, None, term, depth, column, columns), total)
    return total


@triton.jit
def merge_moments(mean, squares, done, tile, exists, count):
    """Each column's mean and sum of squares about it, over `done` earlier rows and the `count` rows of this tile."""
    tile = tile.to(tl.float32)
    tile_mean = column_sums(tile) / count  # rows that do not exist are products of zeros
    centred = tl.where(exists[:, None], tile - tile_mean[None, :], 0.0)
    gap, share = tile_mean - mean, count / (done + count)
    return mean + gap * share, squares + column_sums(centred * centred) + gap * gap * (done * share)


@triton.jit
def column_sums(tile):
    if _INTERPRETING:  # the interpreter adds row by row, where a GPU adds as a tree
        tile = tile.to(tl.float64)
    return tl.sum(tile, 0).to(tl.float32)


@triton.jit
def _shift(x_ptr, channel, channels, rows, layout):
    """For a channel whose values lie close together, one of them; else 0. Subtracting either is exact.

    It is selected rather than averaged, so that every program gets exactly the same value.
    """
    row = (tl.arange(0, SAMPLE_ROWS).to(tl.int64) * rows // SAMPLE_ROWS).to(tl.int32)
    sample = _load_rows(x_ptr, layout, row, rows, channel, channels).to(tl.float32)
    low, high = tl.min(sample, 0), tl.max(sample, 0)
    return tl.where(2 * (high - low) < tl.abs(high), high, 0.0)


@triton.jit(do_not_specialize=["rows", "span", "pixels"])
def outer_products_kernel(
    left_ptr, right_ptr, products_ptr, sums_ptr, shifts_ptr, rows, span, lefts, rights, left_layout, right_layout,
    drop_path_ptr, pixels, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    left_channel, right_channel = output_tile(rights, ROWS, COLUMNS)
    split = tl.program_id(1)
    dtype: tl.constexpr = left_ptr.dtype.element_ty
    if shifts_ptr is not None:
        shift = _shift(left_ptr, left_channel, lefts, rows, left_layout)
    products = tl.zeros([ROWS, COLUMNS], tl.float32)
    sums = tl.zeros([ROWS], tl.float32)
    end = tl.minimum(rows, (split + 1) * span)
    for first in range(split * span, end, DEPTH):
        row = first + tl.arange(0, DEPTH)
        # Loaded as columns: on Ampere, a transposed tile would not be loaded ahead.
        pointers = left_ptr + tl.trans(row_offsets(row, lefts, left_layout)) + left_channel[:, None]
        left = tl.load(pointers, mask=(row[None, :] < end) & (left_channel[:, None] < lefts), other=0.0)
        right = _load_rows(right_ptr, right_layout, row, end, right_channel, rights)
        if shifts_ptr is not None:
            left = rounded(tl.where(row[None, :] < end, left.to(tl.float32) - shift[:, None], 0.0), dtype)
        if drop_path_ptr is not None:
            left = rounded(left.to(tl.float32) * load_drop_path(drop_path_ptr, pixels, row, end)[None, :], dtype)
        products = dot(left, right, products)
        if sums_ptr is not None:
            sums += tl.sum(left.to(tl.float32), 1)
    offsets, inside = elements(left_channel, right_channel, lefts, rights)
    tl.store(products_ptr + split.to(tl.int64) * lefts * rights + offsets, products, mask=inside)
    writes = (left_channel < lefts) & (tl.program_id(0) % tl.cdiv(rights, COLUMNS) == 0)
    if sums_ptr is not None:
        tl.store(sums_ptr + split * lefts + left_channel, sums, mask=writes)
    if shifts_ptr is not None:
        tl.store(shifts_ptr + left_channel, shift, mask=writes & (split == 0))


def constants(tiles: Tiles, rows: int, columns: int, depth: int) -> dict[str, Any]:
    """A launch's options for a product of that size. Tiles shrink to fit, but never below what tensor cores take."""
    least = 16 if tiles == INTERPRETED else 64
    fitted = {
        name: min(tile, max(least, triton.next_power_of_2(size)))
        for name, tile, size in zip(("ROWS", "COLUMNS", "DEPTH"), tiles, (rows, columns, depth), strict=False)
    }
    warps = min(tiles.warps, max(4, fitted["ROWS"] * fitted["COLUMNS"] // 1024))
    return fitted | {"num_warps": warps, "num_stages": tiles.stages, "maxnreg": 255}  # see rows.py for `maxnreg`


def tile_count(options: dict[str, Any], rows: int, columns: int) -> int:
    return triton.cdiv(rows, options["ROWS"]) * triton.cdiv(columns, options["COLUMNS"])


def split_rows(rows: int, tile: int, parts: int) -> tuple[int, int]:
    """The length and the number of at most `parts` spans of whole tiles."""
    span = max(1, -(-rows // (tile * max(1, parts)))) * tile
    return span, -(-rows // span)


def moment_spans(options: dict[str, Any], rows: int, columns: int, device: torch.device) -> tuple[int, int]:
    """Few enough to merge quickly, and whole waves whether a multiprocessor holds one, two or three programs."""
    return split_rows(rows, options["ROWS"], 6 * multiprocessors(device) // triton.cdiv(columns, options["COLUMNS"]))


def like_images(images: Tensor, channels: int, stride: int = 1) -> Tensor:
    """An empty result of a convolution of `images`."""
    count, _, height, width = images.shape
    shape = (count, channels, triton.cdiv(height, stride), triton.cdiv(width, stride))
    return torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=torch.channels_last)


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def layout_of(images: Tensor) -> tuple[int, ...] | None:
    """None for dense channels-last images. For a view of some of their pixels: its height, width and strides."""
    if images.is_contiguous(memory_format=torch.channels_last):
        return None
    return *images.shape[2:], images.stride(0), images.stride(2), images.stride(3)


def drop_path_arguments(drop_path: Tensor | None, images: Tensor) -> tuple[Tensor | None, int | None]:
    """For `load_drop_path`. Without drop path both are None, and so are compiled away."""
    return drop_path, None if drop_path is None else images.shape[2] * images.shape[3]


class Partials(NamedTuple):
    """One result for each span of rows, for a later kernel to add up in a fixed order."""

    products: Tensor  # (spans, left channels, right channels)
    sums: Tensor | None  # (spans, left channels)
    shifts: Tensor | None  # (left channels,)


def outer_products(
    left: Tensor,
    right: Tensor,
    tiles: Tiles,
    *,
    with_sums: bool = False,
    shifted: bool = False,
    drop_path: Tensor | None = None,
) -> Partials:
    """Computes leftᵀ · right, for each span of pixels.

    Args:
        left, right: Half images with the same pixels, and any channels. They may be views of every n-th pixel.
        tiles: The tile sizes.
        with_sums: Whether to sum the columns of `left` too.
        shifted: Whether to subtract from each channel of `left` a value near its mean, first.
        drop_path: fp32 (N,), by which to multiply each image of `left` first, or None.

    Returns:
        The fp32 partial results.
    """
    rows, lefts, rights = rows_of(left), left.shape[1], right.shape[1]
    options = constants(tiles, lefts, rights, rows)
    parts = min(MOST_SPLITS, multiprocessors(left.device) * PARTIAL_FLOATS // (lefts * rights))
    span, spans = split_rows(rows, options["DEPTH"], parts)
    partials = Partials(
        floats(left, spans, lefts, rights),
        floats(left, spans, lefts) if with_sums else None,
        floats(left, lefts) if shifted else None,
    )
    launch(
        outer_products_kernel, (tile_count(options, lefts, rights), spans), left.device,
        left, right, *partials, rows, span, lefts, rights, layout_of(left), layout_of(right),
        *drop_path_arguments(drop_path, left), **options,
    )  # fmt: skip
    return partials
