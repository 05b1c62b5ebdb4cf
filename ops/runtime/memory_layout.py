"""Memory layout helpers, for ops that treat a tensor as a flat array."""

from collections.abc import Sequence

import torch
from torch import Tensor

_CPU_RUN = 2**18  # elements per thread


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of dimensions, with no gaps and no repeats."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape are laid out alike. A dimension of size 1 may have any stride."""
    if a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous()):
        return True
    return all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def ordered_like(tensor: Tensor, model: Tensor) -> Tensor:
    """`tensor` laid out as the dense `model` is, copied only if it has to be."""
    if same_order(tensor, model):
        return tensor
    return tensor.new_empty_strided(model.shape, model.stride()).copy_(tensor)


def flat_runs(dense: Tensor) -> Sequence[Tensor]:
    """1-D views that cover the tensor in memory order.

    On a CPU they are short enough for a temporary to stay in cache, and for the allocator to reuse its memory.
    """
    count, length = dense.numel(), _CPU_RUN * torch.get_num_threads()
    flat = dense if dense.ndim == 1 else dense.as_strided((count,), (1,))
    return flat.split(length) if count > length and dense.is_cpu else (flat,)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the two ranges of addresses intersect. Interleaved views do, even with no element in common."""
    if a.is_meta and a.untyped_storage() is not b.untyped_storage():  # every meta storage starts at address 0
        return False
    return max(a.data_ptr(), b.data_ptr()) < min(_end_address(a), _end_address(b))


def _end_address(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def packed(tensor: Tensor) -> Tensor:
    """As a kernel that takes no strides reads it: images and filters channels-last, and anything else row by row."""
    return channels_last(tensor) if tensor.ndim == 4 else tensor.contiguous()


def adjacent_channels(images: Tensor) -> Tensor:
    """For a kernel that takes the strides between pixels, and so can skip some in place."""
    return images if images.stride(1) == 1 else channels_last(images)


def any_strides(tensor: Tensor) -> Tensor:
    """For a kernel that takes all of the tensor's strides."""
    return tensor


def rows_of(images: Tensor) -> int:
    """Channels-last images are a matrix with a row for each pixel."""
    return images.numel() // images.shape[1]
