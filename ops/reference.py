"""The idiomatic stock PyTorch equivalent of each fused op."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.runtime.rows import checked_labels, class_axis


def cross_entropy(logits: Tensor, target: Tensor, *, label_smoothing: float = 0.0) -> Tensor:
    if not target.is_floating_point():
        target = checked_labels(logits, target, class_axis(logits, 1))
    return F.cross_entropy(logits, target, label_smoothing=label_smoothing)


def binary_cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    label_smoothing: float = 0.0,
    threshold: float | None = None,
    sum_classes: bool = False,
) -> Tensor:
    logits, classes = logits.to(torch.promote_types(logits.dtype, torch.float32)), logits.shape[1]
    if not target.is_floating_point() and target.shape != logits.shape:
        target = checked_labels(logits, target, 1)[:, None] == torch.arange(classes, device=target.device)
    target = target.to(logits.dtype) * (1 - label_smoothing) + label_smoothing / classes
    if threshold is not None:
        target = (target > threshold).to(logits.dtype)
    total = F.binary_cross_entropy_with_logits(logits, target, reduction="sum")
    return total / max(1, len(logits) if sum_classes else logits.numel())


def count_hits(logits: Tensor, target: Tensor, *, topk: tuple[int, ...] = (1,)) -> Tensor:
    """The hits for each k, then the number of rows."""
    target = checked_labels(logits, target, 1)
    best = logits.detach().topk(min(max(topk), logits.shape[1]), dim=1).indices
    hit = best == target[:, None]
    return torch.stack([*(hit[:, :k].sum() for k in topk), target.new_full((), target.numel())])


def normalize_images(pixels: Tensor, mean: Tensor, std: Tensor, mix: Tensor | None = None) -> Tensor:
    """uint8 (N, H, W, 3) to channels-last (N, 3, H, W), in the type of `mean`. See ops.normalize_images."""
    images = pixels.to(mean.dtype)
    if mix is not None:
        share, left, top, right, bottom = mix.to(mean.dtype)
        y, x = (torch.arange(size, device=pixels.device) for size in pixels.shape[1:3])
        in_box = ((y >= top) & (y < bottom))[:, None, None] & ((x >= left) & (x < right))[:, None]
        images = images.roll(1, 0).lerp_(images, torch.where(in_box, 0, share))
    return images.sub_(mean).div_(std).permute(0, 3, 1, 2)


def resize_crops(pixels: Tensor, crops: Tensor, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """(N, size, size, 3), for `normalize_images`. See ops.resize_and_normalize. It reads `crops` on the host."""
    images = []
    for start, height, width, hflip, vflip in crops.tolist():
        crop = pixels[start : start + height * width * 3].reshape(1, height, width, 3).permute(0, 3, 1, 2)
        image = F.interpolate(crop.to(dtype), (size, size), mode="bilinear", antialias=True)
        images.append(image.flip([axis for axis, is_flipped in ((3, hflip), (2, vflip)) if is_flipped]))
    return torch.cat(images).permute(0, 2, 3, 1).contiguous()


class BatchNormAct(nn.BatchNorm2d):
    """BatchNorm, then an optional residual add, then an optional ReLU."""

    def __init__(self, channels: int, *, relu: bool = True, **options: Any) -> None:
        super().__init__(channels, **options)
        self.relu = relu

    def __getattr__(self, name: str) -> Any:
        # convert_sync_batchnorm replaces any BatchNorm subclass, and offers no hook. Asking the layer for a `qconfig`
        # to copy is the one thing that it does and training never does. As a property, this would stop torch.jit too.
        if name == "qconfig":
            raise TypeError(
                f"{type(self).__name__} includes an add and a ReLU, which convert_sync_batchnorm would drop, and has "
                "no quantized form. For statistics over all ranks, use ops.FusedBatchNormAct(channels, sync=True)"
            )
        return super().__getattr__(name)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, drop_path: Tensor | None = None, *, fork: bool = False
    ) -> Any:
        """Computes `relu(drop_path * batch_norm(x) + residual)`.

        Args:
            x: (N, C, H, W), in fp16, bf16, fp32 or fp64.
            residual: Like `x`.
            drop_path: Float (N,), a factor for each image. It needs a residual, and evaluation ignores it.
            fork: Whether to return the output twice, once for each of two consumers.

        Returns:
            The output, like `x`, or a pair of them.
        """
        outputs = self.compute(x, residual, drop_path if self.training else None)
        return outputs if fork else outputs[0]

    def compute(self, x: Tensor, residual: Tensor | None, drop_path: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.add_and_activate(super().forward(x), residual, drop_path)

    def add_and_activate(self, y: Tensor, residual: Tensor | None, drop_path: Tensor | None) -> tuple[Tensor, Tensor]:
        if drop_path is not None:
            y *= drop_path.to(y.dtype)[:, None, None, None]
        if residual is not None:
            y += residual
        if self.relu:
            y.relu_()
        return y, y


class SyncBatchNormAct(BatchNormAct, nn.SyncBatchNorm):
    """The same on torch's SyncBatchNorm, whose `forward` comes next in the method order. It needs GPUs."""


class MaxPool(nn.Module):
    """The stem's max pool: 3×3, with a stride of 2."""

    def forward(self, x: Tensor, *, fork: bool = False) -> Any:
        """Pools, with a padding of 1.

        Args:
            x: (N, C, H, W), in fp16, bf16, fp32 or fp64.
            fork: Whether to return the output twice, once for each of two consumers.

        Returns:
            The output, (N, C, H / 2, W / 2) rounded up, or a pair of them.
        """
        outputs = self.compute(x)
        return outputs if fork else outputs[0]

    def compute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = F.max_pool2d(x, 3, stride=2, padding=1)
        return y, y
