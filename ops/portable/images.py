"""The stock normalisation, in the kernel's type and layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops import reference


def normalize_images(
    pixels: Tensor, mean: Tensor, std: Tensor, mix: Tensor | None, dtype: torch.dtype, channels: int
) -> Tensor:
    out = reference.normalize_images(pixels, mean, std, mix).permute(0, 2, 3, 1).to(dtype)
    return F.pad(out, (0, 1)) if channels == 4 else out.contiguous()
