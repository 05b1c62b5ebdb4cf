"""What programs do to a BatchNorm layer after building it."""

import torch
from torch import nn


def _setting(**values):
    def change(norm):
        for name, value in values.items():
            setattr(norm, name, value)

    return change


NORM_CHANGES = {
    "eval": nn.Module.eval,
    "untracked": _setting(track_running_stats=False),
    "cumulative": _setting(momentum=None),
    "momentum": _setting(momentum=0.7),
    "eps": _setting(eps=0.3),
    "no ReLU": _setting(relu=False),
    "no bias": _setting(bias=None),
    "no affine": _setting(affine=False, weight=None, bias=None),
    "no statistics": torch.func.replace_all_batch_norm_modules_,
}
