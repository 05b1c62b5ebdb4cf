"""torch calls `install` at the end of its import, as it does for any device's plugin."""

import torch
import torch.distributed as dist


def install():
    torch.cuda._lazy_call(_replace_kernels)  # torchrun and a loader's workers never use the card, and need not wait
    _replace_nccl()


def _replace_kernels():
    from tests.support.simulated_gpu import aten, graphs, triton_kernels

    graphs.install()
    aten.install()
    triton_kernels.install()


def _replace_nccl():
    native = dist.init_process_group

    def init_process_group(backend=None, *args, device_id=None, **options):
        return native("gloo", *args, **options)

    dist.init_process_group = init_process_group
