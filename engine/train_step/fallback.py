"""What becomes of a capture that fails."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

Warn = Callable[[str], None]


def print_warning(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


class Failure(NamedTuple):
    """Not the exception itself, whose traceback would keep the capture's tensors alive."""

    cause: str
    is_out_of_memory: bool

    def raise_if_out_of_memory(self) -> None:
        """That is no fault of the graph, and the job decides what to give up."""
        if self.is_out_of_memory:
            raise torch.OutOfMemoryError(self.cause)


def failure_of(capture: Callable[[], object]) -> Failure | None:
    try:
        capture()
    except Exception as error:
        cause = error.__context__ or error  # ending a failed capture raises too, and hides the original error
        first_line = str(cause).strip().partition("\n")[0]
        return Failure(f"{type(cause).__name__}: {first_line}", isinstance(cause, torch.OutOfMemoryError))
    return None
