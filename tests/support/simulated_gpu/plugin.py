"""torch calls `install` at the end of its import, as it does for any device's plugin."""

import atexit

import torch
import torch.distributed as dist


def install():
    torch.cuda._lazy_call(_replace_kernels)  # torchrun and a loader's workers never use the card, and need not wait
    torch.cuda._lazy_call(lambda: atexit.register(_wait_for_autograd_threads))
    _replace_nccl()


def _replace_kernels():
    from tests.support.simulated_gpu import aten, graphs, triton_kernels

    graphs.install()
    aten.install()
    triton_kernels.install()


def _wait_for_autograd_threads():
    """Avoids a race of torch's own, which aborts a program that ends right after a backward pass on any card.

    `backward()` returns before the device's thread has dropped the pass, which holds Python objects. If that thread is
    waiting for the GIL when Python finalises, it is killed inside a destructor. It works in order, so one more pass
    waits for it. This one goes straight to the engine, because `backward()` would attach a Python context to it.
    """
    for index in range(torch.cuda.device_count()):
        leaf = torch.empty(0, device=f"cuda:{index}", requires_grad=True)
        torch.autograd.Variable._execution_engine.run_backward(
            (leaf,),
            (leaf.detach(),),
            keep_graph=False,
            create_graph=False,
            allow_unreachable=True,
            accumulate_grad=True,
        )


def _replace_nccl():
    native = dist.init_process_group

    def init_process_group(backend=None, *args, device_id=None, **options):
        return native("gloo", *args, **options)

    dist.init_process_group = init_process_group
