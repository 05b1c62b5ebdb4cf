"""The boundary of a launcher: tensors cross it in the layout that its kernels read, and torch.compile stops at it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from halfstep.ops.runtime.launch import dry_run
from halfstep.ops.runtime.memory_layout import packed

Launcher = TypeVar("Launcher", bound=Callable[..., Any])
Layout = Callable[[Tensor], Tensor]


def opaque(*mutated: str, **layouts: Layout) -> Callable[[Launcher], Launcher]:
    """Hands the launcher each tensor `packed`, unless `layouts` gives that argument another layout.

    No caller can promise a layout: a saved tensor may come back from a hook with any strides, even in a compiled
    graph, from which a `contiguous()` that did nothing while tracing is gone.

    Under torch.compile the launcher becomes a custom op. Eager calls skip the dispatcher and its cost. The launcher
    must be annotated, return only fresh tensors, and name the arguments that it writes to in `mutated`.
    """

    def wrap(launcher: Launcher) -> Launcher:
        run = _with_layouts(launcher, mutated, layouts)
        name = f"{launcher.__module__}.{launcher.__name__}".replace(".", "_")
        op = torch.library.custom_op(f"halfstep::{name}", run, mutates_args=mutated)

        @op.register_fake
        def allocate_only(*args: Any) -> Any:
            with dry_run():
                return run(*args)

        @functools.wraps(launcher)
        def call(*args: Any) -> Any:
            return op(*args) if torch.compiler.is_compiling() else run(*args)

        return cast(Launcher, call)

    return wrap


def _with_layouts(
    launcher: Callable[..., Any], mutated: tuple[str, ...], layouts: dict[str, Layout]
) -> Callable[..., Any]:
    names = list(inspect.signature(launcher).parameters)
    layout_of_each = [layouts.get(name, packed) for name in names]
    written = [names.index(name) for name in mutated]

    @functools.wraps(launcher)
    def run(*args: Any) -> Any:
        laid_out = list(map(_lay_out, args, layout_of_each))
        results = launcher(*laid_out)
        for place in written:
            if laid_out[place] is not args[place]:
                args[place].copy_(laid_out[place])
        return results

    return run


def _lay_out(argument: Any, layout: Layout) -> Any:
    if isinstance(argument, list):
        return [_lay_out(each, layout) for each in argument]
    return layout(argument) if isinstance(argument, Tensor) else argument
