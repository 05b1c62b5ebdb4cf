"""Fused ops for training in half precision.

Each runs a Triton kernel on CUDA and ROCm tensors, and a portable PyTorch form elsewhere. None waits for the device.
"""

from .accuracy import accuracy, count_hits
from .batch_norm import FusedBatchNormAct
from .cross_entropy import cross_entropy_with_hits, softmax_cross_entropy
from .images import normalize_images
from .loss_scaler import LossScaler
from .max_pool import FusedMaxPool
from .sgd import FusedSGD
from .weighted_sum import weighted_sum

__all__ = [
    "FusedBatchNormAct",
    "FusedMaxPool",
    "FusedSGD",
    "LossScaler",
    "accuracy",
    "count_hits",
    "cross_entropy_with_hits",
    "normalize_images",
    "softmax_cross_entropy",
    "weighted_sum",
]
