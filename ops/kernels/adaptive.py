"""The rules of LARS, AdamW and LAMB, on the tables and kernels of sgd.py.

A trust ratio needs two norms of a whole tensor before any of it is updated. So one launch sums squares by block, the
next adds those up for each tensor, and the update follows.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.functions import expm1
from halfstep.ops.kernels.sgd import (
    BUFFER,
    CLIP,
    COLUMNS,
    DECOUPLED_DECAY,
    FIRST_BLOCK,
    GAIN,
    GROUP,
    LR,
    MOMENTUM,
    MULTIPLIER,
    NUMEL,
    PARAM,
    SETTINGS,
    SKIP,
    VARIANCE,
    WEIGHT_DECAY,
    KernelStep,
    block_pointers,
    is_aligned,
    locate,
    total_of,
    update_block,
    updates_of,
)
from halfstep.ops.runtime.launch import launch
from halfstep.ops.sgd_state import Settings, Slot

BETA2 = tl.constexpr(Settings._fields.index("beta2"))
VARIANCE_GAIN = tl.constexpr(Settings._fields.index("variance_gain"))
LOG_BETA1 = tl.constexpr(Settings._fields.index("log_beta1"))
LOG_BETA2 = tl.constexpr(Settings._fields.index("log_beta2"))
EPS = tl.constexpr(Settings._fields.index("eps"))
TRUST = tl.constexpr(Settings._fields.index("trust"))


@triton.jit
def ratio_kernel(table, hyperparameters, weight_squares, squares, factor, ratios, BLOCK: tl.constexpr):
    """A program for each tensor. `factor` is a clipping that the squares do not have yet."""
    row = table + tl.program_id(0) * COLUMNS
    settings = hyperparameters + tl.load(row + GROUP) * SETTINGS
    first, blocks = tl.load(row + FIRST_BLOCK), (tl.load(row + NUMEL) + BLOCK - 1) // BLOCK
    size = tl.sqrt_rn(total_of(weight_squares + first, blocks, 256))
    reach = tl.sqrt_rn(total_of(squares + first, blocks, 256)) * tl.load(factor)
    trust = tl.load(settings + TRUST)
    adapts = (trust > 0) & (size > 0) & (reach > 0)
    ratio = tl.div_rn(trust * size, tl.where(adapts, tl.fma(tl.load(settings + WEIGHT_DECAY), size, reach), 1.0))
    tl.store(ratios + tl.program_id(0), tl.where(adapts, ratio, 1.0))


@triton.jit
def _lars_rule(row, settings, params, grads, start, mask, multiplier, ratio, SIZE: tl.constexpr, ALIGNED: tl.constexpr):
    buffers = block_pointers(tl.load(row + BUFFER), start, SIZE, ALIGNED)
    param, grad, velocity = tl.load(params, mask), tl.load(grads, mask), tl.load(buffers, mask)
    direction = tl.fma(tl.load(settings + WEIGHT_DECAY), param, grad * multiplier)
    velocity = tl.fma(-tl.load(settings + LR) * ratio, direction, tl.load(settings + MOMENTUM) * velocity)
    tl.store(buffers, velocity, mask)
    return param + velocity


@triton.jit
def _bias_correction(updates, log_beta):
    """1 / (1 - beta^updates). Subtracting in fp32 would leave four digits of it in the first steps."""
    power = updates * log_beta
    less_one = tl.where(power > -0.5, expm1(tl.maximum(power, -0.5)), tl.exp(power) - 1)
    return tl.div_rn(tl.full((), -1.0, tl.float32), less_one)


@triton.jit
def _adam_direction(row, settings, params, grads, start, mask, multiplier, SIZE: tl.constexpr, ALIGNED: tl.constexpr):
    """The weights, and their update before any rate. With `grads`, the moments are advanced first."""
    means = block_pointers(tl.load(row + BUFFER), start, SIZE, ALIGNED)
    variances = block_pointers(tl.load(row + VARIANCE), start, SIZE, ALIGNED)
    param, mean, variance = tl.load(params, mask), tl.load(means, mask), tl.load(variances, mask)
    if grads is not None:
        grad, gain = tl.load(grads, mask) * multiplier, tl.load(settings + GAIN)
        mean = tl.fma(gain, grad, tl.fma(-gain, mean, mean))
        variance = tl.fma(tl.load(settings + VARIANCE_GAIN) * grad, grad, tl.load(settings + BETA2) * variance)
        tl.store(means, mean, mask)
        tl.store(variances, variance, mask)
    mean *= _bias_correction(updates_of(row), tl.load(settings + LOG_BETA1))
    variance *= _bias_correction(updates_of(row), tl.load(settings + LOG_BETA2))
    direction = tl.div_rn(mean, tl.sqrt_rn(variance) + tl.load(settings + EPS))
    return param, tl.fma(tl.load(settings + DECOUPLED_DECAY), param, direction)


@triton.jit
def _adamw_rule(
    row, settings, params, grads, start, mask, multiplier, ratio, SIZE: tl.constexpr, ALIGNED: tl.constexpr
):
    param, direction = _adam_direction(row, settings, params, grads, start, mask, multiplier, SIZE, ALIGNED)
    return tl.fma(-tl.load(settings + LR), direction, param)


@triton.jit
def _lamb_rule(row, settings, params, grads, start, mask, multiplier, ratio, SIZE: tl.constexpr, ALIGNED: tl.constexpr):
    """Working the update out again from the moments costs what storing it would, and needs no buffer."""
    param, direction = _adam_direction(row, settings, params, None, start, mask, multiplier, SIZE, ALIGNED)
    return tl.fma(-tl.load(settings + LR) * ratio, direction, param)


@triton.jit
def _moments_run(row, settings, address, start, mask, multiplier, SIZE: tl.constexpr, ALIGNED: tl.constexpr):
    params = block_pointers(tl.load(row + PARAM), start, SIZE, ALIGNED)
    grads = block_pointers(address, start, SIZE, ALIGNED)
    param, direction = _adam_direction(row, settings, params, grads, start, mask, multiplier, SIZE, ALIGNED)
    if mask is not None:
        param, direction = tl.where(mask, param, 0.0), tl.where(mask, direction, 0.0)
    return tl.sum(param * param), tl.sum(direction * direction)


@triton.jit
def moments_kernel(owners, table, grads, hyperparameters, plan, weight_squares, squares, BLOCK: tl.constexpr):
    """Advances LAMB's moments, and sums each block's squared weights and squared update."""
    row, address, start, remaining = locate(owners, table, grads, BLOCK)
    settings, multiplier = hyperparameters + tl.load(row + GROUP) * SETTINGS, tl.load(plan + MULTIPLIER)
    of_weights, of_update = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    if (address != 0) & (tl.load(plan + SKIP) == 0):
        if is_aligned(row, address) & (remaining >= BLOCK):
            of_weights, of_update = _moments_run(row, settings, address, start, None, multiplier, BLOCK, True)
        else:
            done = 0
            while done < tl.minimum(remaining, BLOCK):
                mask = done + tl.arange(0, BLOCK // 4) < remaining
                first, second = _moments_run(row, settings, address, start + done, mask, multiplier, BLOCK // 4, False)
                of_weights, of_update, done = of_weights + first, of_update + second, done + BLOCK // 4
    tl.store(weight_squares + tl.program_id(0), of_weights)
    tl.store(squares + tl.program_id(0), of_update)


@triton.jit
def lars_kernel(owners, table, grads, hyperparameters, plan, average_rate, ratios, BLOCK: tl.constexpr):
    update_block(owners, table, grads, hyperparameters, plan, average_rate, ratios, _lars_rule, BLOCK)


@triton.jit
def adamw_kernel(owners, table, grads, hyperparameters, plan, average_rate, BLOCK: tl.constexpr):
    update_block(owners, table, grads, hyperparameters, plan, average_rate, None, _adamw_rule, BLOCK)


@triton.jit
def lamb_kernel(owners, table, grads, hyperparameters, plan, average_rate, ratios, BLOCK: tl.constexpr):
    update_block(owners, table, grads, hyperparameters, plan, average_rate, ratios, _lamb_rule, BLOCK)


class AdamWStep(KernelStep):
    def _update(self, addresses: Tensor, hyperparameters: Tensor, average_rate: Tensor | None) -> None:
        self._for_each_block(adamw_kernel, addresses, hyperparameters, self._plan, average_rate)


class _TrustedStep(KernelStep):
    def __init__(self, slots: list[Slot]) -> None:
        super().__init__(slots)
        self._ratios = self._squares.new_empty(len(slots))

    def _find_ratios(self, hyperparameters: Tensor, factor: Tensor) -> None:
        arguments = self._table, hyperparameters, self._weight_squares, self._squares, factor, self._ratios
        launch(ratio_kernel, (len(self._ratios),), self._device, *arguments, BLOCK=self._block, num_warps=1)


class LarsStep(_TrustedStep):
    _measures_weights = True

    def _update(self, addresses: Tensor, hyperparameters: Tensor, average_rate: Tensor | None) -> None:
        self._find_ratios(hyperparameters, self._plan[CLIP.value])
        self._for_each_block(lars_kernel, addresses, hyperparameters, self._plan, average_rate, self._ratios)


class LambStep(_TrustedStep):
    def _update(self, addresses: Tensor, hyperparameters: Tensor, average_rate: Tensor | None) -> None:
        squares = self._weight_squares, self._squares  # the plan has finished with the gradients' squares
        self._for_each_block(moments_kernel, addresses, hyperparameters, self._plan, *squares)
        self._find_ratios(hyperparameters, self._one)
        self._for_each_block(lamb_kernel, addresses, hyperparameters, self._plan, average_rate, self._ratios)
