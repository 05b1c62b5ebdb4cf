"""The folded convolution in plain PyTorch: the functions of kernels/fold.py, with the same roundings.

The notation is that of docs/ops.md#convolutions. Products accumulate in fp32, as on tensor cores.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.ops.runtime.memory_layout import rows_of


def statistics(
    x: Tensor,
    weight: Tensor,
    _tiles: Sequence[int],
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    batches: Tensor | None,
    momentum: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    a, w = _matrix(x), _matrix_of(weight)
    centre = a.mean(0)
    centred = a - centre
    projected = _product(w, _product(centred.T, centred) / len(a))
    mean, variance = (w * centre).sum(1), (w * projected).sum(1).clamp(min=0)
    if running_mean is not None and running_variance is not None and batches is not None:
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance * (len(a) / (len(a) - 1)), momentum)
        batches.add_(1)
    return mean, variance, centre, projected


def convolve(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    affine: list[Tensor],
    eps: float,
    relu: bool,
    with_gates: bool,
    _tiles: Sequence[int],
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    mean, variance, gamma, beta = affine
    z = _product(_matrix(x), _matrix_of(weight).T)
    y = _kept(torch.addcmul(beta, z - mean, gamma * (variance + eps).rsqrt()), keep)
    y = _images(y if residual is None else y + _matrix(residual), x)
    return y.relu() if relu else y, y <= 0 if with_gates else y.new_empty(0, dtype=torch.bool)


def gate(grad: Tensor, other_grad: Tensor | None, gates: Tensor) -> Tensor:
    return torch.where(gates, 0, grad if other_grad is None else grad + other_grad)


def gradient_sums(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    centre: Tensor,
    variance: Tensor,
    drift: Tensor | None,
    eps: float,
    _tiles: Sequence[int],
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    g, w = _matrix(grad), _matrix_of(weight)
    g = g if keep is None else _wide(_kept(g, keep).to(grad.dtype))
    grad_beta, moments = g.sum(0), _product(g.T, _matrix(x) - centre)
    along = (w * moments).sum(1) + (0 if drift is None else drift * grad_beta)
    return grad_beta, along * (variance + eps).rsqrt(), moments, w.norm(dim=1)


def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    terms: list[Tensor],
    sums: list[Tensor],
    synced: list[Tensor],
    eps: float,
    per_row: float,
    _tiles: Sequence[int],
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    moments, lengths, projected, centre, gamma, variance = terms
    w, rows, mean_grad, inverse_std = _matrix_of(weight), rows_of(grad), sums[0] * per_row, (variance + eps).rsqrt()
    k = gamma * inverse_std
    t = k * inverse_std * sums[1] * per_row
    grad_weight = moments * k[:, None] - projected * (rows * t)[:, None]

    bound = torch.maximum((k.abs() * lengths).max(), (t.abs() * lengths.square()).sum())
    scale = (14 - bound.log2().floor()).clamp(max=60).exp2()
    direct, through_variance = (
        (scale * factor).to(x.dtype).to(w.dtype) for factor in (w * k[:, None], -_product(w.T, w * t[:, None]))
    )
    grad_x = _product(_kept(_matrix(grad), keep) - mean_grad, direct) + _product(_matrix(x) - centre, through_variance)
    grad_x /= scale
    if synced:
        own_grad_beta, drift = synced
        grad_x -= (w * (t * drift)[:, None]).sum(0)
        grad_weight += (k * (own_grad_beta - rows * mean_grad) - rows * t * drift).outer(centre)
    return _images(grad_x, grad), grad_weight


def _matrix(images: Tensor) -> Tensor:
    """Always a copy: torch.compile would trace a view, which fails once a saved tensor returns with other strides."""
    wide = torch.promote_types(images.dtype, torch.float32)
    return images.permute(0, 2, 3, 1).to(wide, memory_format=torch.contiguous_format, copy=True).flatten(0, 2)


def _kept(matrix: Tensor, keep: Tensor | None) -> Tensor:
    return matrix if keep is None else (matrix.unflatten(0, (len(keep), -1)) * keep[:, None, None]).flatten(0, 1)


def _matrix_of(weight: Tensor) -> Tensor:
    return _wide(weight.flatten(1))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _images(matrix: Tensor, like: Tensor) -> Tensor:
    return matrix.to(like.dtype).view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)


def _product(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast("cpu" if left.is_meta else left.device.type, enabled=False):
        return left @ right
