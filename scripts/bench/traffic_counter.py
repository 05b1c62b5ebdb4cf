"""Counts a training step's memory traffic, from its torch ops and Triton launches on the `meta` device."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from halfstep.data.batches import Batch
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.train_step.step import TrainStep
from halfstep.ops.runtime.launch import Launch, record_launches
from halfstep.scripts.bench.workload import CLASSES, LR, Workload

aten = torch.ops.aten
META = torch.device("meta")

# By the name of a torch op, or of a kernel's module.
LAYERS = {
    "convolutions": (
        "convolution",
        "convolution_backward",
        "pointwise",
        "grouped",
        "fold",
        "outer_products",
        "junction",
        "space_to_depth",
    ),
    "small matrices": ("fold_algebra", "sum"),
    "batch norm": ("native_batch_norm", "native_batch_norm_backward", "batch_norm"),
    "ReLU": ("relu", "relu_", "threshold_backward", "relu_mask"),
    "adds": ("add", "add_"),
    "pooling": ("max_pool2d_with_indices", "max_pool2d_with_indices_backward", "max_pool", "mean"),
}
INPUT, OPTIMIZER, REST = "input", "optimizer", "casts, classifier, loss"
CATEGORIES = (*LAYERS, INPUT, OPTIMIZER, REST)

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view")
_OVERWRITES = ("copy_", "_foreach_copy_", "fill_", "zero_")
_IGNORE_FIRST_ARGUMENT = (*_OVERWRITES, "new_full", "new_zeros", "ones_like", "zeros_like")
# These reduce over the batch before they can write anything, so they read their leading arguments a second time.
_READ_TWICE = {"native_batch_norm": 1, "native_batch_norm_backward": 2}


@dataclass
class Cost:
    bytes: int = 0
    launches: int = 0


@dataclass
class Traffic:
    """Of one step."""

    costs: dict[str, Cost] = field(default_factory=lambda: {category: Cost() for category in CATEGORIES})
    host_reads: int = 0

    def total(self, categories: Iterable[str] = CATEGORIES) -> Cost:
        costs = [self.costs[category] for category in categories]
        return Cost(sum(cost.bytes for cost in costs), sum(cost.launches for cost in costs))


def count_step(
    workload: Workload,
    *overrides: str,
    alter: Callable[[TrainStep], object] | None = None,
    crop_side: int | None = None,
) -> Traffic:
    """The traffic of the second step, since the first also allocates momentum. `alter` may modify the step first.

    With `crop_side`, the step resizes crops of that side itself.
    """
    with record_launches() as launches:
        with META:
            train_step = TrainStep(workload.config(*overrides), CLASSES, DistributedContext(META))
        if alter:
            alter(train_step)
        counter = _Counter(train_step, launches)
        batch = workload.crops(META, crop_side) if crop_side else workload.batch(META)
        counter.count(batch)
        return counter.count(batch)


class _Counter(TorchDispatchMode):
    def __init__(self, train_step: TrainStep, launches: list[Launch]) -> None:
        super().__init__()
        self._train_step, self._launches = train_step, launches
        self._traffic = Traffic()
        self._phase: str | None = None
        self._attribute(train_step.objective, "normalize", INPUT)
        self._attribute(train_step.updater, "step", OPTIMIZER)
        for group in train_step.updater.optimizer.param_groups:
            if "foreach" in group:
                group["foreach"] = True  # torch's SGD defaults to this on a GPU
        for parameter in train_step.model.parameters():
            # Autograd would copy a gradient that a recorded launch still refers to.
            parameter.register_hook(lambda _: self._charge_launches())

    def count(self, batch: Batch) -> Traffic:
        self._traffic = Traffic()
        with self:
            self._train_step.step([batch], LR)
        self._charge_launches()
        return self._traffic

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if _reads_to_host(op, args, kwargs):
            self._traffic.host_reads += 1
            return op(*tree_map_only(Tensor, lambda tensor: torch.zeros_like(tensor, device="cpu"), args), **kwargs)
        results = _run_as_on_gpu(op, args, kwargs)
        is_free = op.is_view or torch.Tag.inplace_view in op.tags or name in _ALLOCATIONS
        if op is aten.convolution_backward.default:
            # Each gradient is a pass of its own, over the incoming gradient and the other operand.
            grad, x, weight = args[:3]
            for result, operand, is_wanted in zip(results, (weight, x), args[-1], strict=False):
                if is_wanted:
                    self._charge(name, _bytes_of([grad, operand, result]))
        elif not is_free and (moved := _bytes_of_op(op, args, kwargs, results)):
            self._charge(name, moved)
        return results

    def _attribute(self, owner: object, method: str, category: str) -> None:
        """Attributes all traffic in `owner.method` to `category`, whatever ops it uses."""
        original = getattr(owner, method)

        def attributed(*args: Any) -> Any:
            self._charge_launches()
            self._phase = category
            result = original(*args)
            self._charge_launches()
            self._phase = None
            return result

        setattr(owner, method, attributed)

    def _charge_launches(self) -> None:
        for launch in self._launches:
            operands = [getattr(each, "base", each) for each in launch.args]  # a TMA descriptor stands for its tensor
            moved = _bytes_of(operands) + _bytes_behind_tables(launch, self._train_step.updater.optimizer)
            self._charge(launch.kernel.fn.__module__.rpartition(".")[2], moved)
        self._launches.clear()

    def _charge(self, name: str, moved: int) -> None:
        cost = self._traffic.costs[self._phase or next((layer for layer in LAYERS if name in LAYERS[layer]), REST)]
        cost.bytes += moved
        cost.launches += 1


def _reads_to_host(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if op is aten.copy_.default:
        return args[0].is_cpu and args[1].is_meta
    leaves_device = op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu")
    return (leaves_device or torch.Tag.data_dependent_output in op.tags) and args[0].is_meta


def _run_as_on_gpu(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op in (aten._amp_foreach_non_finite_check_and_unscale_.default, aten._amp_update_scale_.default):
        return args[0] if op._schema.returns else None  # they work in place, and have no meta kernels
    results = op(*args, **kwargs)
    if op in (aten.convolution.default, aten.convolution_backward.default):
        # cuDNN keeps our channels-last layout. The meta kernels do not, which would add a copy at every layer.
        return tree_map_only(Tensor, _as_channels_last, results)
    return results


def _as_channels_last(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _bytes_of_op(op: Any, args: Any, kwargs: dict[str, Any], results: Any) -> int:
    name, parameters = op.overloadpacket.__name__, op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    inputs = [given.get(parameter.name) for parameter in parameters if not parameter.is_out]
    changed = [given.get(parameter.name) for parameter in parameters if parameter.is_write]
    read = _bytes_of(inputs[1:] if name in _IGNORE_FIRST_ARGUMENT else inputs)
    return read + _bytes_of(inputs[: _READ_TWICE.get(name, 0)]) + _bytes_of([changed, results])


def _bytes_behind_tables(launch: Launch, optimizer: torch.optim.Optimizer) -> int:
    """FusedSGD's kernels are given tables of addresses, so their arguments do not show what they touch."""
    from halfstep.ops.kernels import sgd

    if launch.kernel is not sgd.measure_kernel and launch.kernel is not sgd.update_kernel:
        return 0
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
    gradients = _bytes_of([weight.grad for weight in weights])
    if launch.kernel is sgd.measure_kernel:
        return gradients
    return gradients + 2 * _bytes_of([weights, [optimizer.state.get(weight) for weight in weights]])  # read, written


def _bytes_of(operands: Any) -> int:
    """The bytes of the device tensors among `operands`. One that is repeated or broadcast counts once."""
    tensors = {id(leaf): leaf for leaf in tree_leaves(operands) if isinstance(leaf, Tensor) and leaf.is_meta}
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors.values())
