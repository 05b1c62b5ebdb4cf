"""A folded block's ReLU mask, which here is a bool for each element: True where the output was 0."""

import torch
from torch import Tensor


def relu_backward(grad: Tensor, other_grad: Tensor | None, relu_mask: Tensor) -> Tensor:
    return torch.where(relu_mask, 0, grad if other_grad is None else grad + other_grad)
