"""The folded convolution in plain PyTorch: the functions of kernels/fold.py, with the same roundings.

The notation is that of docs/design/kernels.md#the-algebra. Products accumulate in fp32, as on tensor cores.
"""

import torch
from torch import Tensor

from halfstep.ops.portable.relu_mask import relu_backward
from halfstep.ops.runtime.memory_layout import rows_of
from halfstep.ops.runtime.operands import Affine, FoldStatistics, FoldSums, FoldTerms, NormGradients, RankTerms
from halfstep.ops.tiles import Tiles

__all__ = ["convolve", "gradient_products", "gradient_sums", "gradients", "relu_backward", "statistics"]


def statistics(
    x: Tensor,
    weight: Tensor,
    _tiles: Tiles,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    batches: Tensor | None,
    momentum: float,
) -> FoldStatistics:
    a, w = _matrix(x), _matrix_of(weight)
    centre = a.mean(0)
    centred = a - centre
    projected = _product(w, _product(centred.T, centred) / len(a))
    mean, variance = (w * centre).sum(1), (w * projected).sum(1).clamp(min=0)
    if running_mean is not None and running_variance is not None and batches is not None:
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance * (len(a) / (len(a) - 1)), momentum)
        batches.add_(1)
    return FoldStatistics(mean, variance, centre, projected)


def convolve(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    affine: Affine,
    eps: float,
    relu: bool,
    with_relu_mask: bool,
    _tiles: Tiles,
    drop_path: Tensor | None,
) -> tuple[Tensor, Tensor]:
    mean, variance, gamma, beta = affine
    z = _product(_matrix(x), _matrix_of(weight).T)
    y = _times_drop_path(torch.addcmul(beta, z - mean, gamma * (variance + eps).rsqrt()), drop_path)
    y = _images(y if residual is None else y + _matrix(residual), x)
    output = y.relu() if relu else y
    relu_mask = y <= 0 if with_relu_mask else y.new_empty(0, dtype=torch.bool)
    return output, relu_mask


def gradient_products(
    grad: Tensor, x: Tensor, centre: Tensor, _tiles: Tiles, drop_path: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Here there is one span, and the products are already those of the centred input."""
    g = _matrix(grad)
    g = g if drop_path is None else _wide(_times_drop_path(g, drop_path).to(grad.dtype))
    return _product(g.T, _matrix(x) - centre), g.sum(0)


def gradient_sums(
    moments: Tensor,
    grad_beta: Tensor,
    weight: Tensor,
    _centre: Tensor,
    variance: Tensor,
    drift: Tensor | None,
    eps: float,
) -> FoldSums:
    w = _matrix_of(weight)
    along = (w * moments).sum(1) + (0 if drift is None else drift * grad_beta)
    return FoldSums(grad_beta, along * (variance + eps).rsqrt(), moments, w.norm(dim=1))


def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    terms: FoldTerms,
    sums: NormGradients,
    synced: RankTerms | None,
    _before: None,
    eps: float,
    per_row: float,
    _tiles: Tiles,
    drop_path: Tensor | None,
) -> tuple[Tensor, Tensor, None]:
    moments, lengths, projected, centre, gamma, variance = terms
    w, rows = _matrix_of(weight), rows_of(grad)
    mean_grad = sums.bias * per_row
    inverse_std = (variance + eps).rsqrt()
    k = gamma * inverse_std
    t = k * inverse_std * sums.weight * per_row
    grad_weight = moments * k[:, None] - projected * (rows * t)[:, None]

    bound = torch.maximum((k.abs() * lengths).max(), (t.abs() * lengths.square()).sum())
    scale = (14 - bound.log2().floor()).clamp(max=60).exp2()
    direct, through_variance = (
        (scale * factor).to(x.dtype).to(w.dtype) for factor in (w * k[:, None], -_product(w.T, w * t[:, None]))
    )
    centred_grad = _times_drop_path(_matrix(grad), drop_path) - mean_grad
    grad_x = _product(centred_grad, direct) + _product(_matrix(x) - centre, through_variance)
    grad_x /= scale
    if synced is not None:
        own_grad_beta, drift = synced
        grad_x -= (w * (t * drift)[:, None]).sum(0)
        grad_weight += (k * (own_grad_beta - rows * mean_grad) - rows * t * drift).outer(centre)
    return _images(grad_x, grad), grad_weight, None


def _matrix(images: Tensor) -> Tensor:
    """Always a copy: torch.compile would trace a view, which fails once a saved tensor returns with other strides."""
    wide = torch.promote_types(images.dtype, torch.float32)
    return images.permute(0, 2, 3, 1).to(wide, memory_format=torch.contiguous_format, copy=True).flatten(0, 2)


def _times_drop_path(matrix: Tensor, drop_path: Tensor | None) -> Tensor:
    if drop_path is None:
        return matrix
    return (matrix.unflatten(0, (len(drop_path), -1)) * drop_path[:, None, None]).flatten(0, 1)


def _matrix_of(weight: Tensor) -> Tensor:
    return _wide(weight.flatten(1))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _images(matrix: Tensor, like: Tensor) -> Tensor:
    return matrix.to(like.dtype).view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)


def _product(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast("cpu" if left.is_meta else left.device.type, enabled=False):
        return left @ right
