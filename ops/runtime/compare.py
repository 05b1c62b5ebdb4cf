"""Measures a fused result's error against the exact result, with stock PyTorch's error as the baseline."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from halfstep.ops.runtime.tolerance import BIAS_SIGMAS, STOCK_ERROR_MULTIPLE, TENSOR_CORE_BIAS, bias_floor, error_floor


@dataclass(frozen=True)
class Results:
    """One quantity, computed three ways from the same inputs."""

    quantity: str
    fused: Tensor
    stock: Tensor
    exact: Tensor
    # The denominator of each element's relative error: the magnitude of the terms summed into it. This exposes errors
    # in small elements, and tolerates cancellation. Defaults to the root mean square of `exact`.
    scale: Tensor | None = None
    where: str = ""  # a layer's or a parameter's name
    precision: torch.dtype | None = None  # the operands' dtype, if it is less precise than the result's
    on_tensor_cores: bool = False
    roundings: float | None = None  # the number of independent rounding errors, if fewer than the elements


Record = Callable[[Results], None]


@dataclass(frozen=True)
class Finding:
    op: str
    quantity: str
    where: str
    shape: tuple[int, ...]
    error: float  # root mean square, relative
    stock_error: float
    allowed_error: float
    bias: float  # the fraction by which the result is systematically too large
    stock_bias: float
    allowed_bias: float

    @property
    def load(self) -> float:
        """The fraction of its tolerance that the op uses. Above 1 it fails."""
        if self.error == 0:
            return 0.0
        if not math.isfinite(self.error) or self.allowed_error == 0:
            return math.inf
        return max(self.error / self.allowed_error, abs(self.bias) / self.allowed_bias)

    def __str__(self) -> str:
        return (
            f"its {self.quantity}{f' at {self.where}' if self.where else ''}, of shape {self.shape}, is off by "
            f"{self.error:.1e} with a bias of {self.bias:+.1e} (stock PyTorch: {self.stock_error:.1e} and "
            f"{self.stock_bias:+.1e}; allowed: {self.allowed_error:.1e} and {self.allowed_bias:.1e})"
        )


@torch.no_grad()
def compare(op: str, backend: str, results: Results) -> Finding | None:
    """None when the comparison would prove nothing, because the exact result is all zeros or overflows."""
    dtype, exact = results.fused.dtype, results.exact.double()
    if not exact.to(dtype).isfinite().all() or not (exact.any() or results.fused.any()):
        return None
    scale = exact.square().mean().sqrt() if results.scale is None else results.scale.double()
    # Below the smallest normal number, rounding errors stop shrinking.
    scale = scale.clamp(min=torch.finfo(dtype if dtype.is_floating_point else torch.float32).smallest_normal)
    signal = exact / scale
    error, bias = _error_and_bias((results.fused - exact) / scale, signal)
    stock_error, stock_bias = _error_and_bias(((results.stock - exact) / scale).nan_to_num_(0, 0, 0), signal)
    allowed_error = allowed_bias = 0.0  # counts must be exact
    dtype = results.precision or dtype
    if dtype.is_floating_point:
        allowed_error = STOCK_ERROR_MULTIPLE * stock_error + error_floor(dtype, backend)
        # Unbiased errors average out, weighted as in the least-squares fit. The bias tolerance covers what remains.
        energy = signal.square().sum().clamp(min=1e-300, max=results.roundings)
        noise = allowed_error / energy.sqrt().item()
        allowed_bias = STOCK_ERROR_MULTIPLE * abs(stock_bias) + BIAS_SIGMAS * noise + bias_floor(dtype, backend)
        if results.on_tensor_cores and backend == "triton":
            allowed_bias += TENSOR_CORE_BIAS
    return Finding(
        op, results.quantity, results.where, tuple(results.fused.shape),
        error, stock_error, allowed_error, bias, stock_bias, allowed_bias,
    )  # fmt: skip


def _error_and_bias(error: Tensor, signal: Tensor) -> tuple[float, float]:
    """The error's size, and the least-squares `bias` in error = bias × signal."""
    bias = (error * signal).sum() / signal.square().sum().clamp(min=1e-300)
    return error.square().mean().sqrt().item(), bias.item()
