"""BatchNorm with given statistics, for a norm that is synced over ranks. Any other runs torch's own."""

from torch import Tensor


def normalize(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """`x` is (N, C, H, W) and the rest are (C,). Autograd differentiates it, in the statistics too."""
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = weight * scale
    y = (x - mean[:, None, None]) * scale[:, None, None]
    return y if bias is None else y + bias[:, None, None]
