"""Fused ops for training in half precision.

Each runs a Triton kernel on CUDA and ROCm tensors, and a portable PyTorch form elsewhere. None syncs with the host.
"""

from halfstep.ops.accuracy import accuracy, count_hits
from halfstep.ops.adam import FusedAdamW, FusedLAMB
from halfstep.ops.batch_norm import FusedBatchNormAct
from halfstep.ops.bce import binary_cross_entropy, binary_cross_entropy_with_hits
from halfstep.ops.cross_entropy import cross_entropy_with_hits, softmax_cross_entropy
from halfstep.ops.fusion import fuse, fusion_report, unfuse
from halfstep.ops.images import normalize_images, resize_and_normalize
from halfstep.ops.lars import FusedLARS
from halfstep.ops.loss_scaler import LossScaler
from halfstep.ops.max_pool import FusedMaxPool
from halfstep.ops.plain_norm import FusedBatchNorm2d
from halfstep.ops.sgd import FusedSGD
from halfstep.ops.weighted_sum import weighted_sum

__all__ = [
    "FusedAdamW",
    "FusedBatchNorm2d",
    "FusedBatchNormAct",
    "FusedLAMB",
    "FusedLARS",
    "FusedMaxPool",
    "FusedSGD",
    "LossScaler",
    "accuracy",
    "binary_cross_entropy",
    "binary_cross_entropy_with_hits",
    "count_hits",
    "cross_entropy_with_hits",
    "fuse",
    "fusion_report",
    "normalize_images",
    "resize_and_normalize",
    "softmax_cross_entropy",
    "unfuse",
    "weighted_sum",
]
