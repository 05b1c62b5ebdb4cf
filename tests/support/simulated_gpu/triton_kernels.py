"""Runs Triton's kernels in its interpreter, with the tiles and grids that they have on a GPU."""

import functools
import os
from unittest import mock

import torch
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from halfstep.ops.kernels import matmul
from tests.support.interpreter import skip_overflow_checks
from tests.support.simulated_gpu.aten import tensors_in
from tests.support.simulated_gpu.graphs import IS_DRY, on_host, submit

IS_COMPILED = os.environ["SIMULATED_GPU_COMPILED"] == "1"
MILLISECONDS = 0.1  # a tenth of what one of torch's kernels takes here, so that `ops.conv=auto` chooses ours

_native_run = JITFunction.run


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _run(kernel, *args, grid, warmup, **options):
    binary = _native_run(kernel, *args, grid=grid, warmup=warmup, **options) if IS_COMPILED else None
    if warmup:
        return binary
    tensors = tensors_in((args, options))
    for tensor in tensors:
        if tensor.numel() and not (tensor.is_cuda or tensor.is_pinned()):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        if tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
            raise ValueError(f"a kernel for {tensor.device} was launched on cuda:{torch.cuda.current_device()}")
    arguments = None if IS_DRY else tree_map_only(Tensor, on_host, (args, options))
    submit(functools.partial(_interpret, kernel, grid, arguments), tensors, MILLISECONDS)
    return binary


def _interpret(kernel, grid, arguments):
    args, options = arguments
    # A launch patches the `tl` that the kernel sees. Triton's own helpers, such as tl.sum, see `core`.
    patches = interpreter._patch_lang(tl.standard.sum.fn)
    try:
        with mock.patch.object(matmul, "_INTERPRETING", tl.constexpr(True)):  # its remedies for the interpreter's bf16
            _interpreted(kernel.fn).run(*args, grid=grid, warmup=False, **options)
    finally:
        patches.restore()


def _call_helper(helper, *args, **options):
    return _interpreted(helper.fn).rewrite()(*args, **options)


def install():
    skip_overflow_checks()
    JITFunction.run = _run
    JITFunction.__call__ = _call_helper
    # The arguments are on the host already.
    interpreter.GridExecutor._init_args_hst = lambda _, args, options: (args, options)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
