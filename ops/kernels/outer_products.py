# mypy: allow-untyped-defs
"""A sum of outer products over the pixels: a 1×1 convolution's weight gradient, or its input's covariance."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.matmul import (
    add_row_sums,
    constants,
    dot,
    drop_path_arguments,
    floats,
    in_tiles,
    layout_of,
    load_drop_path,
    load_tile,
    load_transposed,
    rounded,
    row_offsets,
    split_rows,
    store_tile,
    tile_count,
)
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.tiles import INTERPRETED, Tiles, multiprocessors

# The sum is split until its partial sums hold this many floats per multiprocessor: one large tile each.
PARTIAL_FLOATS = 128 * 128
MOST_SPLITS = 256
SAMPLE_ROWS = tl.constexpr(16)


@triton.jit
def _shift(x_ptr, channel, channels, rows, layout):
    """For a channel whose values lie close together, one of them, which is exact to subtract from those; else 0.

    It is selected rather than averaged, so that every program gets exactly the same value.
    """
    # Steps of the golden ratio. Even steps would land on the same corner of each image, where padding makes all alike.
    fraction = (tl.arange(0, SAMPLE_ROWS) * 40503 + 12345) % 65536
    row = (fraction.to(tl.int64) * rows // 65536).to(tl.int32)
    pointers = x_ptr + row_offsets(row, channels, layout) + channel[None, :]
    sample = tl.load(pointers, mask=channel[None, :] < channels, other=0.0).to(tl.float32)
    low, high = tl.min(sample, 0), tl.max(sample, 0)
    return tl.where(2 * (high - low) < tl.abs(high), high, 0.0)


@triton.jit
def _sum_span(
    left, right, products_ptr, sums_ptr, place, sizes, left_layout, right_layout, shift, drop_path_ptr, pixels,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    first_left, first_right, start, end = place
    rows, lefts, rights = sizes
    products, sums = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, 16], tl.float32)
    tl.assume(start < end)
    for top in range(start, end, DEPTH):
        tile = load_transposed(left, left_layout, top, first_left, rows, lefts, DEPTH, ROWS)
        other = load_tile(right, right_layout, top, first_right, rows, rights, DEPTH, COLUMNS)
        if shift is not None:
            exists = tl.arange(0, DEPTH)[None, :] < rows - top
            tile = tl.where(exists, rounded(tile.to(tl.float32) - shift[:, None], tile.dtype), 0.0)
        if drop_path_ptr is not None:
            drop_path = load_drop_path(drop_path_ptr, pixels, top + tl.arange(0, DEPTH), rows)
            tile = rounded(tile.to(tl.float32) * drop_path[None, :], tile.dtype)
        products = dot(tile, other, products)
        if sums_ptr is not None:
            sums = add_row_sums(tile, sums)
    store_products(products_ptr, tl.program_id(1), first_left, first_right, lefts, rights, products)
    if sums_ptr is not None:
        store_sums(sums_ptr, tl.program_id(1), first_left, lefts, sums, first_right == 0)


@triton.jit
def store_products(products_ptr, span, top, left, rows, columns, products):
    """Into that span's place in a (spans, rows, columns) tensor."""
    store_tile(products_ptr + span.to(tl.int64) * rows * columns, top, left, rows, columns, products)


@triton.jit
def store_sums(sums_ptr, span, top, rows, sums, writes):
    """What `add_row_sums` found, into that span's place in a (spans, rows) tensor."""
    row = top + tl.arange(0, sums.shape[0])
    tl.store(sums_ptr + span * rows + row, tl.sum(sums, 1) / 16, mask=(row < rows) & writes)


@triton.jit
def _place(rows, span, rights, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's first channel on each side, and where its span starts and ends."""
    strips, start = tl.cdiv(rights, COLUMNS), tl.program_id(1) * span
    return tl.program_id(0) // strips * ROWS, tl.program_id(0) % strips * COLUMNS, start, tl.minimum(rows, start + span)


@triton.jit(do_not_specialize=["rows", "span", "pixels"])
def outer_products_kernel(
    grad, x, products_ptr, sums_ptr, rows, span, outputs, inputs, layout, drop_path_ptr, pixels,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    place, sizes = _place(rows, span, inputs, ROWS, COLUMNS), (rows, outputs, inputs)
    _sum_span(
        grad, x, products_ptr, sums_ptr, place, sizes, None, layout, None, drop_path_ptr, pixels, ROWS, COLUMNS, DEPTH
    )


@triton.jit(do_not_specialize=["rows", "span"])
def gram_kernel(
    left, right, x_ptr, products_ptr, sums_ptr, shifts_ptr, rows, span, channels, layout,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    place, sizes = _place(rows, span, channels, ROWS, COLUMNS), (rows, channels, channels)
    channel = place[0] + tl.arange(0, ROWS)
    shift = _shift(x_ptr, channel, channels, rows, layout)
    tl.store(shifts_ptr + channel, shift, mask=(channel < channels) & (place[1] == 0) & (place[2] == 0))
    # A shifted tile must pass through registers, so the usual case has a loop of its own. Each loop stores its own
    # results: if their sums met, ptxas would serialise both.
    if tl.max(tl.abs(shift), 0) != 0:
        _sum_span(
            left, right, products_ptr, sums_ptr, place, sizes, layout, layout, shift, None, 0, ROWS, COLUMNS, DEPTH
        )
    else:
        _sum_span(
            left, right, products_ptr, sums_ptr, place, sizes, layout, layout, None, None, 0, ROWS, COLUMNS, DEPTH
        )


def most_spans(lefts: int, rights: int, device: torch.device) -> int:
    return min(MOST_SPLITS, multiprocessors(device) * PARTIAL_FLOATS // (lefts * rights))


class _Plan:
    def __init__(self, left: Tensor, right: Tensor, tiles: Tiles) -> None:
        self.rows, lefts, rights = rows_of(left), left.shape[1], right.shape[1]
        if tiles != INTERPRETED:  # a larger tile than PARTIAL_FLOATS would leave multiprocessors idle
            tiles = tiles._replace(rows=min(tiles.rows, PARTIAL_FLOATS // tiles.columns))
        self.options = constants(tiles, lefts, rights, self.rows)
        depth = self.options["DEPTH"]
        self.span, self.spans = split_rows(self.rows, depth, most_spans(lefts, rights, left.device))
        self.grid = tile_count(self.options, lefts, rights), self.spans
        self.left = in_tiles(left, tiles, depth, self.options["ROWS"])
        self.right = in_tiles(right, tiles, depth, self.options["COLUMNS"])


def outer_products(
    grad: Tensor, x: Tensor, tiles: Tiles, with_sums: bool, drop_path: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Computes gradᵀ · x for each span of pixels, for a later kernel to add up in a fixed order.

    Args:
        grad: Half (N, O, H, W).
        x: Half (N, I, H, W). It may be a view of every n-th pixel.
        tiles: The tile sizes.
        with_sums: Whether to sum each channel of `grad` too.
        drop_path: fp32 (N,), by which to multiply each image of `grad` first, or None.

    Returns:
        The products, fp32 (spans, O, I), and the sums, fp32 (spans, O).
    """
    plan, outputs, inputs = _Plan(grad, x, tiles), grad.shape[1], x.shape[1]
    products, sums = floats(x, plan.spans, outputs, inputs), floats(x, plan.spans if with_sums else 0, outputs)
    launch(
        outer_products_kernel, plan.grid, x.device,
        plan.left, plan.right, products, sums if with_sums else None, plan.rows, plan.span, outputs, inputs,
        layout_of(x), *drop_path_arguments(drop_path, x), **plan.options,
    )  # fmt: skip
    return products, sums


def gram(x: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor, Tensor]:
    """Computes (x − shifts)ᵀ · x for each span of pixels. A channel's shift is near its mean, if that is large.

    Args:
        x, tiles: As for `outer_products`.

    Returns:
        The products, fp32 (spans, I, I); the sums of x − shifts, fp32 (spans, I); and the shifts, fp32 (I,).
    """
    plan, channels = _Plan(x, x, tiles), x.shape[1]
    results = floats(x, plan.spans, channels, channels), floats(x, plan.spans, channels), floats(x, channels)
    launch(
        gram_kernel, plan.grid, x.device,
        plan.left, plan.right, x, *results, plan.rows, plan.span, channels, layout_of(x), **plan.options,
    )  # fmt: skip
    return results
