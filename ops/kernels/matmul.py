# mypy: allow-untyped-defs
"""What the convolution kernels share: a channels-last tensor is a matrix of (pixels, channels), so a 1×1 convolution
is a matrix product.

Operands are 16 bits wide and sums are fp32. Channel counts are multiples of 16, so every access moves 16 bytes.
A program owns a strip of columns over a span of rows, and walks down it a tile at a time.

On Hopper a product runs while its loop goes on. Two rules keep that fast and safe, and tests read the binaries for
both. Such a loop has no reduction across threads. And no other code reads a tile that a running product does: Triton
would then give that tile one buffer too few, and a copy would overwrite it.
"""

from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from halfstep.ops import tiles as tiling
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.tiles import Tiles, multiprocessors

Matrix: TypeAlias = Tensor | TensorDescriptor

_INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)
PERSISTENT_PROGRAMS = 2  # for each multiprocessor
MOST_KEPT = 256  # the deepest weight whose strip stays in shared memory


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
    """This program's rows and columns, in a flat grid of tiles. Neighbours read the same rows, and share them in L2."""
    strips = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // strips) * ROWS + tl.arange(0, ROWS)
    return row, (tl.program_id(0) % strips) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def output_span(rows, columns, span, COLUMNS: tl.constexpr):
    """In a flat grid of spans by strips: this program's first column and row, its number of rows, and its span's."""
    strips = tl.cdiv(columns, COLUMNS)
    index = tl.program_id(0) // strips
    first = index * span
    return (tl.program_id(0) - index * strips) * COLUMNS, first, tl.minimum(rows - first, span), index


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
        offsets = row[:, None].to(tl.int64) * layout[0]
        for level in tl.static_range(1, len(layout)):
            factor, shift, gap = layout[level]
            gaps = tl.umulhi(row[:, None].to(tl.uint32) << 2, factor.to(tl.uint32)).to(tl.int32) >> shift
            offsets += gaps.to(tl.int64) * gap
    return offsets


@triton.jit
def load_drop_path(drop_path_ptr, pixels, row, rows):
    """Drop path's factor for the image that each row is in."""
    return tl.load(drop_path_ptr + row // pixels, mask=row < rows, other=0.0)


@triton.jit
def load_tile(matrix, layout, top, left, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile of a matrix that `in_tiles` gave, with zeros beyond its edges."""
    if isinstance(matrix, tl.tensor_descriptor):
        tile = matrix.load([top, left])
    else:
        row, column = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
        pointers = matrix + row_offsets(row, columns, layout) + column[None, :]
        tile = tl.load(pointers, mask=(row[:, None] < rows) & (column[None, :] < columns), other=0)
    return tile


@triton.jit
def load_transposed(matrix, layout, top, left, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`load_tile`, transposed, for a product's left side. Ampere does not load ahead what is transposed later."""
    if isinstance(matrix, tl.tensor_descriptor):
        tile = tl.trans(matrix.load([top, left]))
    else:
        row, column = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
        pointers = matrix + tl.trans(row_offsets(row, columns, layout)) + column[:, None]
        tile = tl.load(pointers, mask=(row[None, :] < rows) & (column[:, None] < columns), other=0.0)
    return tile


@triton.jit
def rounded_for(matrix, tile):
    """The tile as `store_tile` takes it."""
    return rounded(tile, matrix.dtype if isinstance(matrix, tl.tensor_descriptor) else matrix.dtype.element_ty)


@triton.jit
def store_tile(matrix, top, left, rows, columns, tile):
    if isinstance(matrix, tl.tensor_descriptor):
        matrix.store([top, left], tile)
    else:
        row, column = top + tl.arange(0, tile.shape[0]), left + tl.arange(0, tile.shape[1])
        offsets, inside = elements(row, column, rows, columns)
        tl.store(matrix + offsets, tile, mask=inside)


@triton.jit
def load_weights(weight, done, left, depth, columns, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, BACK: tl.constexpr):
    """A (COLUMNS, DEPTH) tile of a weight of (columns, depth), or going BACK through it, of one of (depth, columns)."""
    if BACK:
        tile = load_transposed(weight, None, done, left, depth, columns, DEPTH, COLUMNS)
    else:
        tile = load_tile(weight, None, left, done, columns, depth, COLUMNS, DEPTH)
    return tile


@triton.jit
def add_product(
    total, x, layout, weight, kept, top, left, rows, depth, columns, DEPTH: tl.constexpr, BACK: tl.constexpr
):
    """Adds a tile of x times the weight. `kept` is None, or all of `load_weights` for these columns.

    `total` is transposed: (columns, rows). Each thread then holds many pixels of a few channels, which suits BatchNorm.
    """
    COLUMNS: tl.constexpr = total.shape[0]
    ROWS: tl.constexpr = total.shape[1]
    if kept is not None:
        total = dot(kept, tl.trans(load_tile(x, layout, top, 0, rows, depth, ROWS, DEPTH)), total)
    else:
        tl.assume(depth > 0)  # a path around the loop would make ptxas serialise its products
        for done in range(0, depth, DEPTH):
            pixels = load_tile(x, layout, top, done, rows, depth, ROWS, DEPTH)
            total = dot(load_weights(weight, done, left, depth, columns, DEPTH, COLUMNS, BACK), tl.trans(pixels), total)
    return total


@triton.jit
def product(
    x, layout, weight, kept, top, left, rows, depth, columns,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BACK: tl.constexpr,
):  # fmt: skip
    """A (ROWS, COLUMNS) tile of x times the weight."""
    zeros = tl.zeros([COLUMNS, ROWS], tl.float32)
    total = add_product(zeros, x, layout, weight, kept, top, left, rows, depth, columns, DEPTH, BACK)
    return tl.trans(total) + 0.0  # ptxas would read the bare sums too early, and then serialise the loop


@triton.jit
def add_row_sums(tile, sums):
    """Adds each row's sum to all 16 columns of `sums`, as a product with ones."""
    return dot(tile, tl.full([tile.shape[1], 16], 1.0, tl.float32).to(tile.dtype), sums)


@triton.jit
def merge_moments(mean, squares, done, tile, count):
    """Each column's mean and sum of squares about it, over `done` earlier rows and the `count` rows of this tile."""
    tile = tile.to(tl.float32)
    tile_mean = column_sums(tile) / count  # rows that do not exist are zeros
    centred = tl.where(tl.arange(0, tile.shape[0])[:, None] < count, tile - tile_mean[None, :], 0.0)
    gap, share = tile_mean - mean, count / (done + count)
    return mean + gap * share, squares + column_sums(centred * centred) + gap * gap * (done * share)


@triton.jit
def column_sums(tile):
    if _INTERPRETING:  # the interpreter adds row by row, where a GPU adds as a tree
        tile = tile.to(tl.float64)
    return tl.sum(tile, 0).to(tl.float32)


def fitted(tile: int, size: int) -> int:
    """A tile's side shrinks to fit the matrix, but never below what tensor cores and the ReLU's mask take."""
    return min(tile, max(64, triton.next_power_of_2(size)))


def constants(tiles: Tiles, rows: int, columns: int, depth: int) -> dict[str, Any]:
    """A launch's options for a product of that size. See rows.py for `maxnreg`."""
    sides = {
        "ROWS": fitted(tiles.rows, rows),
        "COLUMNS": fitted(tiles.columns, columns),
        "DEPTH": fitted(tiles.depth, depth),
    }
    warps = min(tiles.warps, max(4, sides["ROWS"] * sides["COLUMNS"] // 1024))
    return sides | {"num_warps": warps, "num_stages": tiles.stages, "maxnreg": tiles.registers}


class Product:
    """The launch of `product` over a whole (rows, columns) result."""

    def __init__(
        self, tiles: Tiles, rows: int, columns: int, depth: int, device: torch.device, spans: int | None = None
    ) -> None:
        """It has at most `spans`. With None it has one for each tile, or persists if `tiles` asks for that."""
        self._tiles, self.persists = tiles, tiles.persistent and spans is None and depth <= MOST_KEPT
        if self.persists:
            tiles = tiles._replace(rows=64, depth=MOST_KEPT)
        self.options = constants(tiles, rows, columns, depth)
        height, strips = self.options["ROWS"], triton.cdiv(columns, self.options["COLUMNS"])
        if self.persists:
            spans = PERSISTENT_PROGRAMS * multiprocessors(device) // strips
        if spans is None:
            self.span, self.spans = height, -(-rows // height)
        else:
            self.span, self.spans = split_rows(rows, height, spans)
        self.grid = (self.spans * strips,)

    def pixels(self, images: Tensor) -> Matrix | None:
        return in_tiles(images, self._tiles, self.options["ROWS"], self.options["DEPTH"])

    def weights(self, weight: Tensor, back: bool = False) -> Matrix | None:
        sides = self.options["COLUMNS"], self.options["DEPTH"]
        return in_tiles(weight, self._tiles, *(reversed(sides) if back else sides))

    def result(self, images: Tensor | None) -> Matrix | None:
        return in_tiles(images, self._tiles, self.options["ROWS"], self.options["COLUMNS"])


def in_tiles(matrix: Tensor | None, tiles: Tiles, rows: int, columns: int) -> Matrix | None:
    """Images, filters or a matrix, for `load_tile` and `store_tile`. TMA takes only dense and aligned ones."""
    if matrix is None or not tiles.tma or (matrix.ndim == 4 and layout_of(matrix)) or matrix.storage_offset() % 8:
        return matrix
    width = matrix.shape[1]
    return TensorDescriptor(matrix, [rows_of(matrix), width], [width, 1], [rows, columns])


def tile_count(options: dict[str, Any], rows: int, columns: int) -> int:
    return triton.cdiv(rows, options["ROWS"]) * triton.cdiv(columns, options["COLUMNS"])


def split_rows(rows: int, tile: int, parts: int) -> tuple[int, int]:
    """The length and the number of at most `parts` spans of whole tiles."""
    span = max(tiling.least_span, -(-rows // (tile * max(1, parts)))) * tile
    return span, -(-rows // span)


def moment_spans(tile: int, columns: int, device: torch.device) -> int:
    """Few enough to merge quickly, and whole waves whether a multiprocessor holds one, two or three programs."""
    return 6 * multiprocessors(device) // triton.cdiv(columns, tile)


def like_images(images: Tensor, channels: int, stride: int = 1) -> Tensor:
    """An empty result of a convolution of `images`."""
    count, _, height, width = images.shape
    shape = (count, channels, triton.cdiv(height, stride), triton.cdiv(width, stride))
    return torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=torch.channels_last)


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def layout_of(images: Tensor) -> tuple[Any, ...] | None:
    """None for dense channels-last images.

    For a view of some of their pixels: the stride between those, and then how to divide a row's number by the length of
    a line and by that of an image, each with the gap that follows one, if there is any.
    """
    if images.is_contiguous(memory_format=torch.channels_last):
        return None
    height, width = images.shape[2:]
    image_stride, _, line_stride, pixel_stride = images.stride()
    gaps = (width, line_stride - width * pixel_stride), (height * width, image_stride - height * line_stride)
    return pixel_stride, *((*_reciprocal(length), gap) for length, gap in gaps if gap)


def _reciprocal(divisor: int) -> tuple[int, int]:
    """`n * factor >> (30 + shift)` is `n // divisor` for any n below 2^30. Dividing would hold up a product's loop."""
    shift = (divisor - 1).bit_length()
    return triton.cdiv(1 << (30 + shift), divisor), shift


def drop_path_arguments(drop_path: Tensor | None, images: Tensor) -> tuple[Tensor | None, int | None]:
    """For `load_drop_path`. Without drop path both are None, and so are compiled away."""
    return drop_path, None if drop_path is None else images.shape[2] * images.shape[3]
