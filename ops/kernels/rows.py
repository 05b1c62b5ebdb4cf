# mypy: allow-untyped-defs
"""How the loss and accuracy kernels address logits: as rows of class scores, a tile of rows to each program.

A tensor of any shape is folded to (outer, classes, inner) around its class axis. Row r is [r // inner, :, r % inner].
"""

import math

import triton
import triton.language as tl
from torch import Tensor

# At most 16 elements per thread, and at most 512 threads where a warp has 64. With no `maxnreg`, ptxas picks a
# register budget of its own and spills to meet it. AMD's backend has no such option and rejects unknown ones, so the
# kernels also take it as a constant, which they ignore.
TILES = (
    {"ROWS": 32, "CLASSES": 16, "num_warps": 4, "maxnreg": 255},
    {"ROWS": 4, "CLASSES": 128, "num_warps": 4, "maxnreg": 255},
    {"ROWS": 1, "CLASSES": 1024, "num_warps": 4, "maxnreg": 255},
    {"ROWS": 1, "CLASSES": 4096, "num_warps": 8, "maxnreg": 255},
)


def fold(tensor: Tensor, dim: int) -> Tensor:
    """A view, unless the axes on one side of `dim` cannot share a stride, which takes three axes or more."""
    shape = tensor.shape
    return tensor.reshape(math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))


def plan(folded: Tensor) -> tuple[int, int, dict[str, int]]:
    """The number of rows, the number of programs, and the tile. A row longer than the tile is read in a loop."""
    outer, classes, inner = folded.shape
    rows = outer * inner
    # In an NCHW map a pixel's classes lie far apart and its neighbours are adjacent, so only tall tiles coalesce.
    if classes <= 32 or (folded.stride(2) == 1 and inner >= 16 and rows >= 4096):
        tile = TILES[0]
    elif classes <= 256:
        tile = TILES[1]
    else:
        tile = TILES[2] if classes <= 2048 else TILES[3]
    return rows, -(-rows // tile["ROWS"]), tile


@triton.jit
def program_rows(rows, ROWS: tl.constexpr):
    """This program's row numbers, and which are its own. Those past the end repeat the last, so they can be read."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return tl.minimum(row, rows - 1), row < rows


@triton.jit
def row_offsets(row, inner, outer_stride, inner_stride):
    return row // inner * outer_stride + row % inner * inner_stride


@triton.jit
def load_tile(row_starts, class_stride, column, classes, other: tl.constexpr):
    pointers = row_starts[:, None] + column.to(tl.int64)[None, :] * class_stride
    return tl.load(pointers, mask=column[None, :] < classes, other=other).to(tl.float32)


@triton.jit
def store_tile(row_starts, class_stride, column, classes, owned, values):
    pointers = row_starts[:, None] + column.to(tl.int64)[None, :] * class_stride
    tl.store(pointers, values, mask=owned[:, None] & (column[None, :] < classes))


@triton.jit
def load_labels(pointers, classes, ignore_index):
    """Labels that are safe to index with, which of them were in range, and which are not ignored."""
    label = tl.load(pointers)
    valid = (label >= 0) & (label < classes)
    return tl.where(valid, label, 0).to(tl.int32), valid, label != ignore_index


@triton.jit
def count_ahead(logits, column, label, label_logit):
    """How many of a tile's classes a stable descending sort puts before the label.

    The count is a float so that a NaN logit makes it NaN, which is below no k.
    """
    own = label_logit[:, None]
    ahead = (logits > own) | ((logits == own) & (column[None, :] < label[:, None]))
    return tl.sum(tl.where(logits != logits, logits, ahead.to(tl.float32)), 1)
