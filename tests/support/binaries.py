"""Compiles recorded launches into real GPU binaries, with no GPU, and reads their resource use."""

import importlib
import multiprocessing
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from halfstep.ops.launch import record_launches

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx90a": ("hip", "gfx90a", 64),
    "gfx942": ("hip", "gfx942", 64),
}
# What one program may have: CUDA's table of compute capabilities, and the LDS of a CDNA compute unit.
SHARED_BYTES = {"sm_80": 163 * 1024, "sm_90": 227 * 1024, "sm_100": 227 * 1024, "gfx90a": 2**16, "gfx942": 2**16}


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

    @cached_property
    def assembly(self):
        """On demand, since disassembling a cubin takes as long as compiling it."""
        return self.code if isinstance(self.code, str) else _cuobjdump(self.code, "--dump-sass")

    def __repr__(self):
        return f"{self.kernel} for {self.target} with {self.options}"


def compile_launches(workload, *arguments, targets=tuple(TARGETS)):
    """Every distinct launch that `workload(*arguments)` makes on meta tensors, compiled for each target.

    `workload` is a module-level function. It runs in a new process, because this one may be interpreting.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_compile_all, workload.__module__, workload.__name__, arguments, targets).result()


def _compile_all(module, function, arguments, targets):
    from triton.backends.compiler import GPUTarget

    with record_launches() as launches:
        getattr(importlib.import_module(module), function)(*arguments)
    binaries = {}
    for name in targets:
        target = TARGETS[name]
        for launch in launches:
            source, options = _specialise(launch, GPUTarget(*target))
            key = (name, source.hash(), options.hash())
            if key not in binaries:
                binaries[key] = _compile(launch, source, options, name, GPUTarget(*target))
    return list(binaries.values())


def _specialise(launch, target):
    """Binds the arguments as Triton does at a real launch: types, alignment, and integers equal to 1."""
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    backend, kernel = make_backend(target), launch.kernel
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound = bind(*launch.args, **launch.options)
    options, signature, constants, hints = kernel._pack_args(backend, dict(launch.options), *bound)
    return ASTSource(kernel, signature, constants, hints), options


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
    return Binary(launch.kernel.__name__, name, launch.options, arguments, threads, spilled, shared, code)


def _cuobjdump(cubin, option):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def assert_fit_every_target(binaries):
    assert {binary.target for binary in binaries} == set(TARGETS)
    assert [binary for binary in binaries if binary.spilled] == []
    assert [binary for binary in binaries if binary.threads > 1024] == []
    assert [binary for binary in binaries if binary.shared > SHARED_BYTES[binary.target]] == []
