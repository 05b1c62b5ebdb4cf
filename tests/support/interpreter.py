"""Lets one test process run both the portable forms and the interpreted kernels.

Triton decides between compiling and interpreting when a kernel is defined; the ops decide at each call.
So the kernels are defined with the interpreter on, and it is then switched off until a test asks for it.
"""

import dataclasses
import importlib
import importlib.util
import operator
import os
import pkgutil

import torch

from halfstep.ops import kernels

AVAILABLE = importlib.util.find_spec("triton") is not None and not torch.cuda.is_available()


def load_kernels():
    if AVAILABLE:
        os.environ["TRITON_INTERPRET"] = "1"
        for module in pkgutil.iter_modules(kernels.__path__):
            importlib.import_module(f"halfstep.ops.kernels.{module.name}")
        _patch_once_per_launch()
        skip_repeated_work()
    os.environ.pop("TRITON_INTERPRET", None)


def skip_repeated_work():
    from triton.language import block_type
    from triton.runtime import interpreter

    # It repeats each integer op in 64 bits, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It builds its table of types at each lookup.
    look_up, known = interpreter._get_np_dtype, {}

    def look_up_once(dtype):
        name = "pointer" if dtype.scalar.is_ptr() else dtype.scalar.name
        if name not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = look_up_once

    # It validates and names the type of every block that it computes.
    build, built = block_type.__init__, {}

    def build_once(self, element_ty, shape):
        key = (element_ty.name, *map(operator.index, shape))
        if key not in built:
            build(self, element_ty, shape)
            built[key] = dict(vars(self))
        vars(self).update(built[key])

    block_type.__init__ = build_once


def _patch_once_per_launch():
    """The interpreter swaps in its own triton.language at every helper call, which takes half of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None  # only a launch's first call uses the result

    def launch_afresh(*args, **options):
        patched.clear()
        return launch(*args, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
