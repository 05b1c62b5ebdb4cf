"""The groups of values that an op hands to either of its forms, kernels or portable.

Tensors here are fp32, or fp64 in the portable form of an fp64 op. Their order is that of the kernels' arguments.
A folded convolution has I inputs and O outputs, and its symbols are those of docs/design/kernels.md#the-algebra.
"""

from typing import NamedTuple

from torch import Tensor


class LossOptions(NamedTuple):
    dim: int  # the class axis, counted from the front
    ignore_index: int
    smoothing: float
    reduction: str  # "mean", "sum" or "none"


class LossResults(NamedTuple):
    loss: Tensor  # 0-d, or a value for each row if the reduction is "none"
    softmax: Tensor | None  # in the logits' shape and type
    hits: Tensor | None  # int64 (3,): top-1 hits, top-5 hits, rows counted
    saved: tuple[Tensor, ...]  # for the `backward` of the same form


class Affine(NamedTuple):
    """BatchNorm as `(x - mean) / sqrt(variance + eps) * weight + bias`. Each is (C,)."""

    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor


class NormInput(NamedTuple):
    """What a norm and its ReLU were computed from."""

    x: Tensor  # half images
    mean: Tensor  # as in Affine
    variance: Tensor
    weight: Tensor
    bias: Tensor
    eps: float


class RunningStatistics(NamedTuple):
    """A norm's buffers, for a form to update in place. All three are None if it is not to."""

    mean: Tensor | None  # (C,)
    variance: Tensor | None  # (C,)
    batches: Tensor | None  # int64, 0-d
    momentum: float


class NormGradients(NamedTuple):
    """The gradients of a norm's parameters, each (C,). They are also the sums that its input's gradient needs."""

    bias: Tensor
    weight: Tensor


class FoldStatistics(NamedTuple):
    mean: Tensor  # (O,), of the result that the convolution would have
    variance: Tensor  # (O,), biased
    centre: Tensor  # (I,): ā, the input's mean
    projected: Tensor  # (O, I): W C, the weight times the input's covariance


class FoldSums(NamedTuple):
    """What backward's first pass over the pixels finds."""

    grad_beta: Tensor  # (O,)
    grad_gamma: Tensor  # (O,)
    moments: Tensor  # (O, I): M, the gradient times the centred input
    lengths: Tensor  # (O,), of the weight's rows


class FoldTerms(NamedTuple):
    """What backward's second pass is built from."""

    moments: Tensor  # as in FoldSums
    lengths: Tensor
    projected: Tensor  # as in FoldStatistics
    centre: Tensor
    gamma: Tensor  # (O,)
    variance: Tensor  # (O,), over all ranks in a synced norm


class RankTerms(NamedTuple):
    """What a synced norm adds to them. Each is (O,)."""

    grad_beta: Tensor  # of this rank's pixels alone
    drift: Tensor  # this rank's mean less the pooled one
