"""Fused ops for training in half precision.

Each runs a Triton kernel on CUDA and ROCm tensors, and a portable PyTorch form elsewhere. None waits for the device.
"""

from .accuracy import accuracy, count_hits
from .cross_entropy import cross_entropy_with_hits, softmax_cross_entropy
from .loss_scaler import LossScaler
from .sgd import FusedSGD
from .weighted_sum import weighted_sum

__all__ = [
    "FusedSGD",
    "LossScaler",
    "accuracy",
    "count_hits",
    "cross_entropy_with_hits",
    "softmax_cross_entropy",
    "weighted_sum",
]
