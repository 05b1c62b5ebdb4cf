"""Compiles recorded launches into real GPU binaries, with no GPU, and reads their resource use."""

import hashlib
import multiprocessing
import os
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import pytest

from halfstep.ops.runtime.launch import record_launches

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx90a": ("hip", "gfx90a", 64),
    "gfx942": ("hip", "gfx942", 64),
}
# The matrix products depend on a card's shared memory, so they are also compiled for these, which have less.
CONSUMER_TARGETS = {"sm_86": ("cuda", 86, 32), "sm_120": ("cuda", 120, 32)}
QUICK_TARGETS = ("sm_90", "gfx942")  # one for each vendor
# Test parameters: every target, with those that the quick tier leaves out marked as sweeps.
EACH_TARGET = [pytest.param(name, marks=() if name in QUICK_TARGETS else pytest.mark.sweep) for name in TARGETS]
# Shared memory per program: from CUDA's table of compute capabilities, and the LDS of a CDNA compute unit.
SHARED_BYTES = {"sm_80": 163 * 1024, "sm_90": 227 * 1024, "sm_100": 227 * 1024, "gfx90a": 2**16, "gfx942": 2**16}
SHARED_BYTES |= dict.fromkeys(CONSUMER_TARGETS, 99 * 1024)


@dataclass(frozen=True)
class Binary:
    kernel: str
    target: str
    options: dict
    arguments: tuple  # the names of those that are not compiled in as constants
    threads: int
    spilled: int  # bytes of stack and local memory (NVIDIA), or of scratch (AMD)
    shared: int  # bytes of shared memory
    code: bytes | str  # a cubin, or AMDGCN
    ttgir: str
    ptx: str | None

    @cached_property
    def assembly(self):
        """On demand, since disassembling a cubin takes as long as compiling it."""
        return self.code if isinstance(self.code, str) else _cuobjdump(self.code, "--dump-sass")

    @cached_property
    def ptxas_report(self):
        """What `ptxas -v` says of a binary for sm_90."""
        import triton

        command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", "-o", os.devnull]
        return _output_of(command, self.ptx.encode(), "kernel.ptx", "ptxas-report")

    def __repr__(self):
        return f"{self.kernel} for {self.target} with {self.options}"


def compile_launches(workload, *arguments, target):
    """Every distinct launch that `workload(*arguments)` makes on meta tensors, compiled for `target`.

    `workload` is a module-level function. It runs in a process that all tests share, so it must undo any patches.
    """
    try:
        return _compiler_process().submit(_compile_all, workload, arguments, target).result()
    except BrokenProcessPool:
        _compiler_process.cache_clear()  # a compiler crash should fail only the test that caused it
        raise


@cache
def _compiler_process():
    """The test process has defined its kernels for the interpreter, so it cannot compile them."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def count_binaries(workload, *arguments, target):
    """How many `compile_launches` would build."""
    return _compiler_process().submit(_count, workload, arguments, target).result()


def _count(workload, arguments, name):
    return len(_distinct_launches(workload, arguments, name))


def _compile_all(workload, arguments, name):
    return [_compile(*each) for each in _distinct_launches(workload, arguments, name)]


def _distinct_launches(workload, arguments, name):
    from triton.backends.compiler import GPUTarget

    with record_launches() as launches:
        workload(*arguments)
    target, distinct = GPUTarget(*(TARGETS | CONSUMER_TARGETS)[name]), {}
    for launch in launches:
        source, options = _specialise(launch, target)
        distinct.setdefault((source.hash(), options.hash()), (launch, source, options, name, target))
    return list(distinct.values())


def _specialise(launch, target):
    """Binds the arguments as Triton does at a real launch: types, alignment, and integers equal to 1."""
    from triton.compiler import ASTSource

    kernel = launch.kernel
    backend, bind = _binder(kernel, target)
    bound = bind(*launch.args, **launch.options)
    options, signature, constants, hints = kernel._pack_args(backend, dict(launch.options), *bound)
    return ASTSource(kernel, signature, constants, hints), options


@cache
def _binder(kernel, target):
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    backend = make_backend(target)
    return backend, create_function_from_signature(kernel.signature, kernel.params, backend)


def _compile(launch, source, options, name, target):
    import triton

    compiled = triton.compile(source, target=target, options=options.__dict__)
    if target.backend == "cuda":
        code = compiled.asm["cubin"]
        sizes = re.search(r"STACK:(\d+) .*LOCAL:(\d+)", _cuobjdump(code, "--dump-resource-usage")).groups()
    else:
        code = compiled.asm["amdgcn"]
        sizes = re.search(r"\.private_segment_fixed_size:\s+(\d+)", code).groups()
    arguments = tuple(argument for argument, kind in source.signature.items() if kind != "constexpr")
    threads = options.num_warps * target.warp_size
    spilled, shared = sum(map(int, sizes)), compiled.metadata.shared
    stages = compiled.asm["ttgir"], compiled.asm.get("ptx")
    return Binary(launch.kernel.__name__, name, launch.options, arguments, threads, spilled, shared, code, *stages)


def _cuobjdump(cubin, option):
    import triton

    return _output_of([triton.knobs.nvidia.cuobjdump.path, option], cubin, "kernel.cubin", option.removeprefix("--"))


def _output_of(command, content, file_name, name):
    """The output is stored beside the binaries in Triton's cache, which lasts from one run of the tests to the next."""
    from triton.runtime.cache import get_cache_manager

    entry = get_cache_manager(hashlib.sha256(content).hexdigest())
    if not entry.get_file(name):
        command = [*command, entry.put(content, file_name)]
        entry.put(subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout, name)
    return Path(entry.get_file(name)).read_text()


def assert_fit(binaries):
    """There are some, none spills registers, and each is within its target's limits."""
    assert binaries
    assert [binary for binary in binaries if binary.spilled] == []
    assert [binary for binary in binaries if binary.threads > 1024] == []
    assert [binary for binary in binaries if binary.shared > SHARED_BYTES[binary.target]] == []
