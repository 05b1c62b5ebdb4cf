"""Runs Triton's kernels in its interpreter, with the tiles and grids that they have on a GPU."""

import dataclasses
import functools
import os

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.support.interpreter import skip_repeated_work
from tests.support.simulated_gpu.aten import map_tensors, tensors_in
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
    tensors = tensors_in(([getattr(each, "base", each) for each in args], options))
    for tensor in tensors:
        if tensor.numel() and not (tensor.is_cuda or tensor.is_pinned()):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        if tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
            raise ValueError(f"a kernel for {tensor.device} was launched on cuda:{torch.cuda.current_device()}")
    arguments = None if IS_DRY else ([_on_host(each) for each in args], map_tensors(on_host, options))
    submit(functools.partial(_interpret, kernel, grid, arguments), tensors, MILLISECONDS)
    return binary


def _on_host(argument):
    if isinstance(argument, TensorDescriptor):
        return dataclasses.replace(argument, base=on_host(argument.base))
    return map_tensors(on_host, argument)


def _interpret(kernel, grid, arguments):
    args, options = arguments
    # A launch patches the `tl` that the kernel sees. Triton's own helpers, such as tl.sum, see `core`.
    patches = interpreter._patch_lang(tl.standard.sum.fn)
    try:
        _interpreted(kernel.fn).run(*args, grid=grid, warmup=False, **options)
    finally:
        patches.restore()


def _call_helper(helper, *args, **options):
    return _interpreted(helper.fn).rewrite()(*args, **options)


def _compute_as_a_gpu():
    """The interpreter truncates to bf16, multiplies bf16's bits as integers, and sums row by row."""
    builder, reductions = interpreter.InterpreterBuilder, interpreter.ReduceOps
    native_cast, native_dot, native_sum = builder.cast_impl, builder.create_dot, reductions.sum

    def cast(self, source, to):
        if (source.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.tensor(source.data).bfloat16()
            return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        if (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return native_cast(self, source, to)

    def dot(self, left, right, *rest):
        if left.dtype.scalar == tl.bfloat16:
            left, right = cast(self, left, tl.float32), cast(self, right, tl.float32)
        return native_dot(self, left, right, *rest)

    def tree_sum(self, values):
        if values.dtype != tl.float32:
            return native_sum(self, values)
        total = np.sum(values.handle.data, axis=self.axis, keepdims=self.keep_dims, dtype=np.float64)
        return self.to_tensor(total.astype(np.float32), tl.float32)

    builder.cast_impl, builder.create_dot, reductions.sum = cast, dot, tree_sum


def install():
    skip_repeated_work()
    _compute_as_a_gpu()
    JITFunction.run = _run
    JITFunction.__call__ = _call_helper
    # The arguments are on the host already.
    interpreter.GridExecutor._init_args_hst = lambda _, args, options: (args, options)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
