"""The three kernels of a fused optimizer: measure the gradients, plan the step, update the weights. And SGD's rule.

`measure` and `update` run a program for each block of each parameter, and find their memory through tables of
addresses. `plan` is one program between them. It writes all the state that blocks share, so that no program reads
what another writes in the same launch.
"""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.launch import launch
from halfstep.ops.sgd_state import CLIP_EPSILON, Scaling, Settings, Slot, is_capturing, upload

BLOCK = 4096
NUM_WARPS = 8
INTERPRETER_BLOCK = 2**16  # for large models: the interpreter is faster with fewer, larger programs
RESERVED_CAPTURES = 32

# The columns of the parameter table. The first five are addresses, which are 0 where there is no such tensor.
PARAM = tl.constexpr(0)
BUFFER = tl.constexpr(1)
UPDATES = tl.constexpr(2)
AVERAGE = tl.constexpr(3)
VARIANCE = tl.constexpr(4)
NUMEL = tl.constexpr(5)
GROUP = tl.constexpr(6)
FIRST_BLOCK = tl.constexpr(7)
COLUMNS = tl.constexpr(8)

LR = tl.constexpr(Settings._fields.index("lr"))
WEIGHT_DECAY = tl.constexpr(Settings._fields.index("weight_decay"))
DECOUPLED_DECAY = tl.constexpr(Settings._fields.index("decoupled_decay"))
KEEPS_STATE = tl.constexpr(Settings._fields.index("keeps_state"))
MOMENTUM = tl.constexpr(Settings._fields.index("momentum"))
GAIN = tl.constexpr(Settings._fields.index("gain"))
NESTEROV = tl.constexpr(Settings._fields.index("nesterov"))
SETTINGS = tl.constexpr(len(Settings._fields))

# What `plan` tells `update`.
SKIP = tl.constexpr(0)
MULTIPLIER = tl.constexpr(1)
CLIP = tl.constexpr(2)  # the part of the multiplier that is not unscaling

EPSILON = tl.constexpr(CLIP_EPSILON)


@triton.jit
def locate(owners, table, grads, BLOCK: tl.constexpr):
    """This program's row of the table, its gradient's address, its first element, and the elements from there on."""
    owner = tl.load(owners + tl.program_id(0))
    row = table + owner * COLUMNS
    start = (tl.program_id(0) - tl.load(row + FIRST_BLOCK)) * BLOCK
    return row, tl.load(grads + owner), start, tl.load(row + NUMEL) - start


@triton.jit
def block_pointers(address, start, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    first = (address + start * 4).to(tl.pointer_type(tl.float32))
    if ALIGNED:  # the compiler knows nothing of an address that was loaded from memory
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, BLOCK)


@triton.jit
def _reciprocal(scale):
    return tl.div_rn(tl.full((), 1.0, tl.float32), scale)


@triton.jit
def _load_block(address, start, remaining, BLOCK: tl.constexpr):
    if (address != 0) & (remaining >= BLOCK) & (address % 16 == 0):
        values = tl.load(block_pointers(address, start, BLOCK, True))
    else:
        mask = (address != 0) & (tl.arange(0, BLOCK) < remaining)
        values = tl.load(block_pointers(address, start, BLOCK, False), mask=mask, other=0.0)
    return values


@triton.jit
def measure_kernel(owners, table, grads, loss_scale, squares, weight_squares, BLOCK: tl.constexpr):
    """Each block's sum of squared, unscaled gradients. NaN means overflow; inf only that the sum is large."""
    row, address, start, remaining = locate(owners, table, grads, BLOCK)
    grad = _load_block(address, start, remaining, BLOCK) * _reciprocal(tl.load(loss_scale))
    square = tl.where(tl.abs(grad) < float("inf"), grad * grad, float("nan"))
    tl.store(squares + tl.program_id(0), tl.sum(square))
    if weight_squares is not None:
        param = _load_block(tl.load(row + PARAM), start, remaining, BLOCK)
        tl.store(weight_squares + tl.program_id(0), tl.sum(param * param))


@triton.jit
def total_of(values, count, CHUNK: tl.constexpr):
    sums = tl.zeros((CHUNK,), tl.float32)
    start = 0
    while start < count:
        offsets = start + tl.arange(0, CHUNK)
        sums += tl.load(values + offsets, mask=offsets < count, other=0.0)
        start += CHUNK
    return tl.sum(sums)


@triton.jit
def _count_update(table, grads, hyperparameters, param_count, CHUNK: tl.constexpr):
    """Counts this step for each momentum buffer that it will write."""
    start = 0
    while start < param_count:
        index = start + tl.arange(0, CHUNK)
        inside = index < param_count
        row = table + index * COLUMNS
        address = tl.load(row + UPDATES, mask=inside, other=0)
        kept = tl.load(hyperparameters + tl.load(row + GROUP, mask=inside, other=0) * SETTINGS + KEEPS_STATE)
        written = (address != 0) & (kept != 0) & (tl.load(grads + index, mask=inside, other=0) != 0)
        updates = address.to(tl.pointer_type(tl.float32))
        tl.store(updates, tl.load(updates, mask=written, other=0.0) + 1, mask=written)
        start += CHUNK


@triton.jit(do_not_specialize=["param_count", "square_count", "exact_clip", "growth_interval"])
def plan_kernel(
    plan,
    table,
    grads,
    hyperparameters,
    param_count,
    squares,
    square_count,
    max_grad_norm,
    exact_clip,
    loss_scale,
    found_inf,
    grad_norm,
    overflowed=None,
    skipped_steps=None,
    clean_steps=None,
    growth_interval=0,
    growth_factor=1.0,
    backoff_factor=1.0,
    min_scale=1.0,
    max_scale=1.0,
):
    """Launched as one warp: with more, one could store the new scale before another had loaded the old."""
    scale = tl.load(loss_scale)
    multiplier = _reciprocal(scale)
    total = total_of(squares, square_count, 1024)
    if grad_norm is not None:
        tl.store(grad_norm, tl.sqrt_rn(total))
    clip = tl.div_rn(
        tl.full((), max_grad_norm, tl.float32), tl.sqrt_rn(total) + tl.where(exact_clip != 0, 0.0, EPSILON)
    )
    clip = tl.where((max_grad_norm == 0) | (clip > 1), 1.0, clip)  # tl.minimum would hide a NaN

    if overflowed is None:
        skip = tl.load(found_inf) != 0
    else:
        skip = total != total
        clean = tl.where(skip, 0, tl.load(clean_steps) + 1)
        grows = clean >= growth_interval
        scale *= tl.where(skip, backoff_factor, tl.where(grows, growth_factor, 1.0))
        tl.store(loss_scale, tl.minimum(tl.maximum(scale, min_scale), max_scale))
        tl.store(clean_steps, tl.where(grows, 0, clean))
        tl.store(overflowed, skip)
        tl.store(skipped_steps, tl.load(skipped_steps) + skip.to(tl.int64))

    tl.store(plan + SKIP, skip.to(tl.float32))
    tl.store(plan + MULTIPLIER, multiplier * clip)
    tl.store(plan + CLIP, clip)
    if skip == 0:
        _count_update(table, grads, hyperparameters, param_count, 256)


@triton.jit
def updates_of(row):
    """How many times this parameter has been updated, counting the present step."""
    return tl.load(tl.load(row + UPDATES).to(tl.pointer_type(tl.float32)))


@triton.jit
def _sgd_rule(row, settings, params, grads, start, mask, multiplier, ratio, SIZE: tl.constexpr, ALIGNED: tl.constexpr):
    """A rule writes its own state, and returns the new weights."""
    lr, weight_decay = tl.load(settings + LR), tl.load(settings + WEIGHT_DECAY)
    momentum, buffer_address = tl.load(settings + MOMENTUM), tl.load(row + BUFFER)
    # Each branch does its own loads, so that all of them are in flight together. The explicit fma keeps the rounding
    # the same whether or not the memory is aligned.
    if (momentum != 0) & (buffer_address != 0):
        buffers = block_pointers(buffer_address, start, SIZE, ALIGNED)
        param, grad, velocity = tl.load(params, mask), tl.load(grads, mask), tl.load(buffers, mask)
        gain = tl.where(updates_of(row) == 1, 1.0, tl.load(settings + GAIN))  # the first update is not dampened
        direction = tl.fma(weight_decay, param, grad * multiplier)
        velocity = tl.fma(gain, direction, momentum * velocity)
        direction = tl.where(tl.load(settings + NESTEROV) != 0, tl.fma(momentum, velocity, direction), velocity)
        tl.store(buffers, velocity, mask)
    else:
        param, grad = tl.load(params, mask), tl.load(grads, mask)
        direction = tl.fma(weight_decay, param, grad * multiplier)
    return tl.fma(-lr, tl.fma(tl.load(settings + DECOUPLED_DECAY), param, direction), param)


@triton.jit
def _update_run(
    row, settings, grad_address, start, mask, multiplier, ratio, average_rate,
    rule: tl.constexpr, SIZE: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    params = block_pointers(tl.load(row + PARAM), start, SIZE, ALIGNED)
    grads = block_pointers(grad_address, start, SIZE, ALIGNED)
    param = rule(row, settings, params, grads, start, mask, multiplier, ratio, SIZE, ALIGNED)
    tl.store(params, param, mask)
    if average_rate is not None:
        rate, address = tl.load(average_rate), tl.load(row + AVERAGE)
        if (rate != 0) & (address != 0):
            averages = block_pointers(address, start, SIZE, ALIGNED)
            average = tl.load(averages, mask)
            tl.store(averages, tl.where(rate == 1, param, tl.fma(rate, param - average, average)), mask)


@triton.jit
def is_aligned(row, grad_address):
    state = tl.load(row + BUFFER) | tl.load(row + VARIANCE) | tl.load(row + AVERAGE)
    return (grad_address | tl.load(row + PARAM) | state) % 16 == 0


@triton.jit
def update_block(
    owners, table, grads, hyperparameters, plan, average_rate, ratios, rule: tl.constexpr, BLOCK: tl.constexpr
):
    row, address, start, remaining = locate(owners, table, grads, BLOCK)
    settings = hyperparameters + tl.load(row + GROUP) * SETTINGS
    multiplier = tl.load(plan + MULTIPLIER)
    ratio = 1.0 if ratios is None else tl.load(ratios + tl.load(owners + tl.program_id(0)))
    if (address != 0) & (tl.load(plan + SKIP) == 0):
        # A mask would break the 16-byte accesses into single elements.
        if is_aligned(row, address) & (remaining >= BLOCK):
            _update_run(row, settings, address, start, None, multiplier, ratio, average_rate, rule, BLOCK, True)
        else:  # in quarters, or this path's addresses would take so many registers that both lose occupancy
            done = 0
            while done < tl.minimum(remaining, BLOCK):
                mask = done + tl.arange(0, BLOCK // 4) < remaining
                _update_run(
                    row, settings, address, start + done, mask, multiplier, ratio, average_rate, rule, BLOCK // 4, False
                )
                done += BLOCK // 4


@triton.jit
def update_kernel(owners, table, grads, hyperparameters, plan, average_rate, BLOCK: tl.constexpr):
    update_block(owners, table, grads, hyperparameters, plan, average_rate, None, _sgd_rule, BLOCK)


class KernelStep:
    """The tables for one arrangement of parameters in memory, and the launches that use them."""

    _measures_weights = False  # in the same launch as the gradients

    def __init__(self, slots: list[Slot]) -> None:
        self._device = device = slots[0].param.device
        self._block = BLOCK
        if backend_of("optimizer", device) == "triton-interpreter":
            if device.type != "cpu":
                raise RuntimeError("Triton's interpreter cannot follow addresses on a GPU: unset TRITON_INTERPRET")
            if sum(slot.param.numel() for slot in slots) > 256 * BLOCK:
                self._block = INTERPRETER_BLOCK
        self._rows, owners = self._tabulate(slots)
        self._table = upload(torch.empty((len(slots), COLUMNS.value), dtype=torch.int64, device=device), self._rows)
        self._owners = upload(torch.empty(len(owners), dtype=torch.int32, device=device), owners)
        self._squares = torch.empty(len(owners), dtype=torch.float32, device=device)
        self._weight_squares = torch.empty_like(self._squares)
        self._plan = torch.empty(3, dtype=torch.float32, device=device)
        self._one = torch.ones((), dtype=torch.float32, device=device)
        self._zero = torch.zeros((), dtype=torch.float32, device=device)
        self._grad_table = GradientTable(len(slots), device)

    def serves(self, slots: list[Slot]) -> bool:
        return slots[0].param.device == self._device and self._tabulate(slots)[0] == self._rows

    def step(
        self, grads: list[Tensor | None], hyperparameters: Tensor, scaling: Scaling, average_rate: Tensor | None
    ) -> None:
        """Updates the parameters, their state and any dynamic loss scale, in place.

        Args:
            grads: For each slot, an fp32 gradient that is laid out as its parameter is, or None.
            hyperparameters: fp32 (groups, SETTINGS), a row of Settings for each parameter group.
            scaling: How to unscale, clip and skip.
            average_rate: fp32, 0-d: how far the slots' averages move. None if there are none.
        """
        addresses = self._grad_table.addresses_of(grads)
        loss_scale = self._one if scaling.loss_scale is None else scaling.loss_scale
        found_inf = self._zero if scaling.found_inf is None else scaling.found_inf
        dynamic = scaling.dynamic

        wants_norm = scaling.max_grad_norm is not None or scaling.grad_norm is not None
        measures = dynamic is not None or wants_norm or self._measures_weights
        if measures:
            weight_squares = self._weight_squares if self._measures_weights else None
            self._for_each_block(measure_kernel, addresses, loss_scale, self._squares, weight_squares)
        arguments: list[object] = [self._plan, self._table, addresses, hyperparameters, len(grads)]
        arguments += [self._squares, len(self._owners) if measures else 0, float(scaling.max_grad_norm or 0)]
        arguments += [int(scaling.exact_clip), loss_scale, found_inf, scaling.grad_norm]
        if dynamic is not None:
            arguments += [dynamic.overflowed, dynamic.skipped_steps, dynamic.clean_steps, dynamic.growth_interval]
            arguments += [dynamic.growth_factor, dynamic.backoff_factor, dynamic.minimum, dynamic.maximum]
        launch(plan_kernel, (1,), self._device, *arguments, num_warps=1)
        self._update(addresses, hyperparameters, average_rate)

    def _update(self, addresses: Tensor, hyperparameters: Tensor, average_rate: Tensor | None) -> None:
        self._for_each_block(update_kernel, addresses, hyperparameters, self._plan, average_rate)

    def _for_each_block(self, kernel: object, *arguments: Tensor | None) -> None:
        grid, tables = (len(self._owners),), (self._owners, self._table)
        launch(kernel, grid, self._device, *tables, *arguments, BLOCK=self._block, num_warps=NUM_WARPS)

    def _tabulate(self, slots: list[Slot]) -> tuple[list[tuple[int, ...]], list[int]]:
        """The parameter table, and for each block the row that owns it."""
        rows: list[tuple[int, ...]] = []
        owners: list[int] = []
        for index, (param, group, momentum, average) in enumerate(slots):
            buffer, updates, variance = momentum or (None, None, None)
            addresses = (0 if each is None else each.data_ptr() for each in (param, buffer, updates, average, variance))
            rows.append((*addresses, param.numel(), group, len(owners)))
            owners += [index] * triton.cdiv(param.numel(), self._block)
        return rows, owners


class GradientTable:
    """The gradients' addresses on the device, with 0 for a parameter that has none. They may move at any step."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._table = torch.empty(count, dtype=torch.int64, device=device)
        self._sent: list[int] = []
        # Pinned now, because whether memory can be pinned during a capture depends on the version of torch.
        self._spare_sources = self._pin_sources()
        self._captured_sources: list[Tensor] = []

    def addresses_of(self, grads: list[Tensor | None]) -> Tensor:
        addresses = [0 if grad is None else grad.data_ptr() or 1 for grad in grads]  # 1 marks an empty one, never read
        if is_capturing(self._table.device):
            return self._capture_upload(addresses)
        if addresses != self._sent:
            upload(self._table, addresses)
            self._sent = addresses
        return self._table

    def _capture_upload(self, addresses: list[int]) -> Tensor:
        """The copy becomes part of the graph and runs at each replay, so its source must live on unchanged.

        Its target is the graph's own, which lets eager steps and several graphs take turns.
        """
        if not self._spare_sources:
            self._spare_sources = self._pin_sources()
        source = self._spare_sources.pop().copy_(torch.tensor(addresses, dtype=torch.int64, device="cpu"))
        self._captured_sources.append(source)
        return torch.empty_like(self._table).copy_(source, non_blocking=True)

    def _pin_sources(self) -> list[Tensor]:
        shape = (RESERVED_CAPTURES, self._table.numel())
        return list(torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=self._table.is_cuda))
