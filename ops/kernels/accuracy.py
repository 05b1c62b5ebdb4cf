# mypy: allow-untyped-defs
"""Top-k hits for several k from one pass over the logits."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.kernels.rows import count_ahead, fold, load_labels, load_tile, plan, program_rows, row_offsets
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import any_strides


@triton.jit(do_not_specialize=["rows", "ignore_index"])
def accuracy_kernel(
    logits_ptr, outer_stride, class_stride, inner_stride,
    labels_ptr, label_stride,
    counts_ptr,
    rows, classes, inner, ignore_index,
    TOPK: tl.constexpr, COUNTS: tl.constexpr, ROWS: tl.constexpr, CLASSES: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    row, owned = program_rows(rows, ROWS)
    logit_rows = logits_ptr + row_offsets(row, inner, outer_stride, inner_stride)
    label, valid, counted = load_labels(labels_ptr + row * label_stride, classes, ignore_index)
    label_logit = tl.load(logit_rows + label.to(tl.int64) * class_stride).to(tl.float32)

    rank = tl.zeros([ROWS], tl.float32)
    for start in range(0, classes, CLASSES):
        column = start + tl.arange(0, CLASSES)
        logits = load_tile(logit_rows, class_stride, column, classes, float("-inf"))
        rank += count_ahead(logits, column, label, label_logit)

    counted &= owned
    counts_ptr += tl.program_id(0).to(tl.int64) * COUNTS
    for i in tl.static_range(COUNTS - 1):
        tl.store(counts_ptr + i, tl.sum((counted & valid & (rank < TOPK[i])).to(tl.int32)))
    tl.store(counts_ptr + COUNTS - 1, tl.sum(counted.to(tl.int32)))


@opaque(logits=any_strides, labels=any_strides)
def count_hits(logits: Tensor, labels: Tensor, topk: Sequence[int], ignore_index: int) -> Tensor:
    """Counts the rows whose label is among their k largest logits.

    Args:
        logits: Float (N, C, ...).
        labels: int64 (N, ...).
        topk: Each k, from 1 to C.
        ignore_index: The label of rows that do not count.

    Returns:
        int64 (len(topk) + 1,): the hits for each k, then the rows counted.
    """
    folded, labels = fold(logits, 1), labels.reshape(-1)
    rows, programs, tile = plan(folded)
    counts = labels.new_empty((programs, len(topk) + 1))
    launch(
        accuracy_kernel, (programs,), logits.device,
        folded, *folded.stride(),
        labels, labels.stride(0),
        counts,
        rows, *folded.shape[1:], ignore_index,
        TOPK=tuple(topk), COUNTS=len(topk) + 1, **tile,
    )  # fmt: skip
    return counts.sum(0)
