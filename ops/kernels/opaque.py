"""Lets torch.compile call a launcher without tracing into it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from halfstep.ops.launch import dry_run

Launcher = TypeVar("Launcher", bound=Callable[..., Any])


def opaque(*mutated: str) -> Callable[[Launcher], Launcher]:
    """Under torch.compile the launcher becomes a custom op. Eager calls skip the dispatcher and its cost.

    The launcher must be annotated, return only fresh tensors, and name the arguments that it writes to.
    """

    def wrap(launcher: Launcher) -> Launcher:
        name = f"{launcher.__module__}.{launcher.__name__}".replace(".", "_")
        op = torch.library.custom_op(f"halfstep::{name}", launcher, mutates_args=mutated)

        @op.register_fake
        def allocate_only(*args: Any) -> Any:
            with dry_run():
                return launcher(*args)

        @functools.wraps(launcher)
        def call(*args: Any) -> Any:
            return op(*args) if torch.compiler.is_compiling() else launcher(*args)

        return cast(Launcher, call)

    return wrap
