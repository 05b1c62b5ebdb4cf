"""A stand-in for CUDA graphs that has their pitfall: a replay runs no Python, so host values are frozen."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from halfstep.engine.runtime.capture import Recorder


class TapeRecorder(Recorder):
    """Records each torch op and each interpreted kernel with its very tensors, and replays them on that memory."""

    def record(self, work):
        from triton.runtime.interpreter import InterpretedFunction

        tape, run = [], InterpretedFunction.run

        def run_kernel(*args, **options):
            tape.append((run, args, options, None))
            with _disable_current_modes():
                run(*args, **options)

        class Recording(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                results = op(*args, **(kwargs or {}))
                if op.namespace == "aten" and not op.is_view and "empty" not in op.__name__:
                    tape.append((op, args, kwargs or {}, results))
                return results

        with pytest.MonkeyPatch.context() as patch, Recording():
            patch.setattr(InterpretedFunction, "run", run_kernel)
            work()

        @torch.no_grad()
        def replay():
            for op, args, options, results in tape:
                for old, new in zip(tree_leaves(results), tree_leaves(op(*args, **options)), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)

        return replay
