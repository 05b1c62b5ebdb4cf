"""How far a fused result may be from the exact one: the project's one table of tolerances."""

import torch

# An op may err by this multiple of stock PyTorch's own error on the same inputs...
STOCK_ERROR_MULTIPLE = 3.0

# ...plus this share of the result, since stock PyTorch is sometimes exact by luck. For the 16-bit types it is one
# rounding. fp32 results are chains of fp32 operations, and a GPU's exp, log and division are good to 2 ulp or so.
_FLOOR = {
    torch.float16: 2.0**-11,
    torch.bfloat16: 2.0**-8,
    torch.float32: 2.0**-21,
    torch.float64: 2.0**-48,
}

# Rounding errors average out, and a wrong formula's do not. A bias is allowed this many standard errors.
BIAS_SIGMAS = 4.0

# Tensor cores truncate as they accumulate, so a long sum of squares comes out small by up to 2^-23 for each of its
# steps, of which a span has several hundred. A folded convolution takes its variance from such a sum.
TENSOR_CORE_BIAS = 2.0**-14


def error_floor(dtype: torch.dtype, backend: str) -> float:
    """The relative error that a result of this type is always allowed."""
    return _FLOOR[dtype] * (2 if _truncates(dtype, backend) else 1)


def bias_floor(dtype: torch.dtype, backend: str) -> float:
    """The share by which all the elements of a result may be too large or too small together."""
    return error_floor(dtype, backend) if _truncates(dtype, backend) else _FLOOR[torch.float32]


def _truncates(dtype: torch.dtype, backend: str) -> bool:
    return dtype == torch.bfloat16 and backend == "triton-interpreter"  # where hardware rounds to nearest
