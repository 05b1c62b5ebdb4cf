"""The boundary of a launcher: tensors cross it in the layout that its kernels read, and torch.compile stops at it."""

import functools
import inspect
import itertools
from collections.abc import Callable
from types import GenericAlias
from typing import Any, TypeVar, cast, get_args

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
    must be annotated, have no defaults, return only fresh tensors, and name in `mutated` the arguments that it writes.
    """

    def wrap(launcher: Launcher) -> Launcher:
        run = _with_layouts(launcher, mutated, layouts)
        run_as_op = _as_custom_op(run, mutated)

        @functools.wraps(launcher)
        def call(*args: Any) -> Any:
            return run_as_op(*args) if torch.compiler.is_compiling() else run(*args)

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
        laid_out = [_lay_out(argument, layout) for argument, layout in zip(args, layout_of_each, strict=True)]
        results = launcher(*laid_out)
        for place in written:
            if laid_out[place] is not args[place]:
                args[place].copy_(laid_out[place])
        return results

    return run


def _lay_out(argument: Any, layout: Layout) -> Any:
    if isinstance(argument, Tensor):
        return layout(argument)
    if hasattr(argument, "_fields"):
        return argument._make(_lay_out(field, layout) for field in argument)
    return argument


def _as_custom_op(run: Callable[..., Any], mutated: tuple[str, ...]) -> Callable[..., Any]:
    """`run` behind a custom op. An op cannot take a named tuple, so it takes each field as an argument of its own."""
    signature = inspect.signature(run)
    tuple_types = [_named_tuple_in(parameter.annotation) for parameter in signature.parameters.values()]
    field_counts = [len(kind._fields) if kind else 0 for kind in tuple_types]
    result_type = _named_tuple_in(signature.return_annotation)

    def run_on_fields(*fields: Any) -> Any:
        remaining, args = iter(fields), []
        for kind, count in zip(tuple_types, field_counts, strict=True):
            if kind is None:
                args.append(next(remaining))
            else:
                group = kind._make(itertools.islice(remaining, count))
                args.append(None if group[0] is None else group)
        results = run(*args)
        return results if result_type is None else tuple(results)

    run_on_fields.__signature__ = _with_fields(signature)  # type: ignore[attr-defined]
    name = f"{run.__module__}.{run.__name__}".replace(".", "_")
    op = torch.library.custom_op(f"halfstep::{name}", run_on_fields, mutates_args=mutated)

    @op.register_fake
    def allocate_only(*fields: Any) -> Any:
        with dry_run():
            return run_on_fields(*fields)

    def run_as_op(*args: Any) -> Any:
        fields = []
        for argument, count in zip(args, field_counts, strict=True):
            if count == 0:
                fields.append(argument)
            else:
                fields.extend([None] * count if argument is None else argument)
        results = op(*fields)
        return results if result_type is None else result_type(*results)

    return run_as_op


def _with_fields(signature: inspect.Signature) -> inspect.Signature:
    """The signature with each named tuple's fields in its place."""
    parameters = []
    for parameter in signature.parameters.values():
        kind = _named_tuple_in(parameter.annotation)
        if kind is None:
            parameters.append(parameter)
            continue
        for field, annotation in kind.__annotations__.items():
            parameters.append(parameter.replace(name=f"{parameter.name}_{field}", annotation=annotation | None))
    returned = signature.return_annotation
    if _named_tuple_in(returned):
        returned = GenericAlias(tuple, tuple(returned.__annotations__.values()))
    return inspect.Signature(parameters, return_annotation=returned)


def _named_tuple_in(annotation: Any) -> Any:
    """The class of `SomeTuple` or `SomeTuple | None`, and None for any other annotation."""
    return next((kind for kind in (annotation, *get_args(annotation)) if hasattr(kind, "_fields")), None)
