"""The work that `halfstep bench ops` times: each op, written the best way in each library."""

import importlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import SGD, Optimizer

from halfstep import ops
from halfstep.engine.train_step.registry import OPTIMIZERS
from halfstep.ops import reference
from halfstep.ops.runtime.optimizer import FusedOptimizer
from halfstep.scripts.bench import apex_rival
from halfstep.scripts.bench.timing import Contender, Step, Unavailable

OURS, STOCK, COMPILED, APEX, LIGER, COPY = "halfstep", "stock", "torch.compile", "apex", "Liger-Kernel", "plain copy"
FOREACH_SGD, FUSED_SGD = "foreach SGD", "torch's fused SGD"

BATCH_SIZE = 256
FULL_SUM_ELEMENTS = 500_000_000
LOSS_SCALE = 1024.0  # small enough for Liger-Kernel, whose loss has the logits' type

LossWithHits = Callable[[Tensor, Tensor], tuple[Tensor, Sequence[Tensor] | Tensor]]


@dataclass(frozen=True)
class Case:
    op: str
    description: str
    contenders: dict[str, Contender]
    h100_targets: dict[str, float] = field(default_factory=dict)  # the target speedup over each rival
    bytes_moved: dict[str, int] = field(default_factory=dict)  # if given, compare bandwidth instead of time


def _loss_step(make_loss: Callable[[], LossWithHits], classes: int, dtype: torch.dtype, device: torch.device) -> Step:
    loss_with_hits = make_loss()
    logits, target = _logits_and_target(classes, dtype, device)  # a copy each, since Liger-Kernel overwrites them
    logits.requires_grad_()
    scale = torch.full((), LOSS_SCALE, device=device)

    def step() -> object:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss, hits = loss_with_hits(logits, target)
        return loss.detach(), hits, *torch.autograd.grad(loss, logits, scale)

    return step


def loss_case(classes: int, dtype: torch.dtype, device: torch.device) -> Case:
    losses: dict[str, Callable[[], LossWithHits]] = {
        OURS: lambda: ops.cross_entropy_with_hits,
        STOCK: lambda: _stock_loss,
        COMPILED: lambda: torch.compile(_stock_loss, dynamic=False),
        APEX: partial(_apex_loss, device),
        LIGER: partial(_liger_loss, device),
    }
    return Case(
        "loss",
        f"Loss and accuracy, forward and backward, {_describe_logits(classes, dtype)}",
        {name: partial(_loss_step, make_loss, classes, dtype, device) for name, make_loss in losses.items()},
        h100_targets={STOCK: 2.0} if classes == 1000 else {},
    )


def bce_case(classes: int, dtype: torch.dtype, device: torch.device) -> Case:
    def stock(logits: Tensor, target: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return reference.binary_cross_entropy(logits, target, label_smoothing=0.1), _stock_hits(logits, target)

    losses: dict[str, Callable[[], LossWithHits]] = {
        OURS: lambda: partial(ops.binary_cross_entropy_with_hits, label_smoothing=0.1),
        STOCK: lambda: stock,
        COMPILED: lambda: torch.compile(stock, dynamic=False),
    }
    return Case(
        "bce",
        f"Smoothed BCE and accuracy, forward and backward, {_describe_logits(classes, dtype)}",
        {name: partial(_loss_step, make_loss, classes, dtype, device) for name, make_loss in losses.items()},
    )


def _stock_loss(logits: Tensor, target: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
    return F.cross_entropy(logits, target), _stock_hits(logits, target)


def _apex_loss(device: torch.device) -> LossWithHits:
    apex_rival.require(device)
    return lambda logits, target: (apex_rival.cross_entropy(logits, target), _stock_hits(logits, target))


def _liger_loss(device: torch.device) -> LossWithHits:
    try:
        from liger_kernel.transformers import LigerCrossEntropyLoss
    except ModuleNotFoundError as error:
        raise Unavailable("not installed") from error
    if device.type != "cuda":
        raise Unavailable("needs a GPU")
    cross_entropy = LigerCrossEntropyLoss()

    def loss_with_hits(logits: Tensor, target: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        hits = _stock_hits(logits, target)  # first, since the loss writes its gradient over the logits
        return cross_entropy(logits, target), hits

    return loss_with_hits


def accuracy_case(classes: int, dtype: torch.dtype, device: torch.device) -> Case:
    def contender(accuracy: Callable[[Tensor, Tensor], object]) -> Step:
        return partial(accuracy, *_logits_and_target(classes, dtype, device))

    return Case(
        "accuracy",
        f"Top-1 and top-5 accuracy, {_describe_logits(classes, dtype)}",
        {
            OURS: lambda: contender(partial(ops.accuracy, topk=(1, 5))),
            STOCK: lambda: contender(_stock_accuracy),
            COMPILED: lambda: contender(torch.compile(_stock_accuracy, dynamic=False)),
        },
    )


def _stock_accuracy(logits: Tensor, target: Tensor) -> list[Tensor]:
    return [hits / len(target) for hits in _stock_hits(logits, target)]


def _stock_hits(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    correct = logits.detach().topk(min(5, logits.shape[1])).indices == target[:, None]
    return correct[:, 0].sum(), correct.sum()


def _logits_and_target(classes: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The same batch at every call, with the right class favoured."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(BATCH_SIZE, classes, generator=generator)
    target = torch.randint(classes, (BATCH_SIZE,), generator=generator)
    logits[torch.arange(BATCH_SIZE), target] += 2
    return logits.to(device, dtype), target.to(device)


def _describe_logits(classes: int, dtype: torch.dtype) -> str:
    return f"{BATCH_SIZE}×{classes} {str(dtype).removeprefix('torch.')}"


def weighted_sum_case(elements: int, device: torch.device) -> Case:
    a, b = 0.9, 0.1

    @cache
    def operands() -> tuple[Tensor, Tensor, Tensor]:
        """Shared, since they can fill the device."""
        x, y, out = (torch.rand(elements, device=device) for _ in range(3))
        return x, y, out

    def ours(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
        return ops.weighted_sum([x, y], [a, b], out=out)

    def stock(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
        return torch.mul(x, a, out=out).add_(y, alpha=b)

    def for_compiler(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
        return out.copy_(a * x + b * y)

    def apex() -> Step:
        apex_rival.require(device)
        from apex.multi_tensor_apply import multi_tensor_applier

        axpby = importlib.import_module("amp_C").multi_tensor_axpby
        x, y, out = operands()
        overflowed = torch.zeros(1, dtype=torch.int32, device=device)

        def step() -> Tensor:
            multi_tensor_applier(axpby, overflowed, [[x], [y], [out]], a, b, 0)  # 0: look for overflow in x alone
            return out

        return step

    contenders: dict[str, Contender] = {
        OURS: lambda: partial(ours, *operands()),
        STOCK: lambda: partial(stock, *operands()),
        COMPILED: lambda: partial(torch.compile(for_compiler, dynamic=False), *operands()),
        APEX: apex,
        COPY: lambda: partial(operands()[2].copy_, operands()[0]),
    }
    return Case(
        "weighted_sum",
        f"Weighted sum of two tensors of {elements:,} floats",
        contenders,
        h100_targets={COPY: 0.9} if elements >= FULL_SUM_ELEMENTS else {},
        bytes_moved={name: (2 if name == COPY else 3) * 4 * elements for name in contenders},  # the minimum traffic
    )


def _optimizer_step(make: Callable[..., Optimizer], shapes: Sequence[Sequence[int]], device: torch.device) -> Step:
    # GradScaler unscales gradients in place, so at any other scale repeated steps would shrink them to subnormals.
    # A scale held at 1 costs the same reads and writes.
    held_at_one: dict[str, Any] = {"init_scale": 1.0, "growth_interval": 2**30}
    params = _params_with_grads(shapes, device)
    optimizer = make(params)
    is_ours = isinstance(optimizer, FusedOptimizer)
    scaler: Any = ops.LossScaler(device, **held_at_one) if is_ours else torch.amp.GradScaler(device.type, **held_at_one)
    scaler.scale(torch.ones((), device=device))  # GradScaler creates its scale at first use

    def step() -> list[Tensor]:
        scaler.step(optimizer)
        if not is_ours:
            scaler.update()
        return params

    return step


def optimizer_case(shapes: Sequence[Sequence[int]], device: torch.device, name: str = "sgd") -> Case:
    row = OPTIMIZERS[name]
    settings = {"lr": 0.1 if name == "sgd" else 1e-3, "weight_decay": 1e-4}
    settings |= {"momentum": 0.9} if name in ("sgd", "lars") else {}

    def contender(make: Callable[..., Optimizer], **options: Any) -> Step:
        return _optimizer_step(partial(make, **settings, **options), shapes, device)

    def apex() -> Step:
        apex_rival.require(device)
        return contender(row.forms["apex"])

    for_graphs = {"capturable": True} if name == "adamw" and device.type == "cuda" else {}
    contenders: dict[str, Contender] = {
        OURS: partial(contender, row.forms["fused"], max_grad_norm=None),
        STOCK: partial(contender, row.forms["reference"], **for_graphs),
    }
    if name == "sgd":
        contenders[FOREACH_SGD] = partial(contender, SGD, foreach=True)
        contenders[FUSED_SGD] = partial(contender, SGD, fused=True)
        contenders[COMPILED] = partial(contender, _compiled_sgd)
    title = "AdamW" if name == "adamw" else name.upper()
    return Case(
        "optimizer" if name == "sgd" else name,
        f"{title} step with loss scaling, {sum(map(math.prod, shapes)):,} weights in {len(shapes)} tensors",
        contenders | ({APEX: apex} if "apex" in row.forms else {}),
        h100_targets={FOREACH_SGD: 2.0, FUSED_SGD: 1.0},
    )


def _compiled_sgd(params: list[Tensor], **settings: Any) -> Optimizer:
    optimizer = SGD(params, **settings)
    for param in params:  # same result as no buffer, and avoids a separate compilation for the first step
        optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)
    optimizer.step = torch.compile(optimizer.step)  # type: ignore[method-assign]
    return optimizer


def _params_with_grads(shapes: Iterable[Sequence[int]], device: torch.device) -> list[Tensor]:
    """The same weights and gradients at every call."""
    generator = torch.Generator(device).manual_seed(0)
    params = []
    for shape in shapes:
        param = torch.empty(shape, device=device).uniform_(-0.1, 0.1, generator=generator).requires_grad_()
        param.grad = torch.empty_like(param).uniform_(-1e-3, 1e-3, generator=generator)
        params.append(param)
    return params


def resnet50_shapes() -> list[torch.Size]:
    from torchvision.models import resnet50

    with torch.device("meta"):
        return [param.shape for param in resnet50().parameters()]
