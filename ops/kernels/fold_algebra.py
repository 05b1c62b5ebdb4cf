# mypy: allow-untyped-defs
"""The small matrices of a folded convolution, in fp32. docs/design/kernels.md derives them, in the same notation.

The weight W is (outputs, inputs), and is the rounded one that the products really use.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernels.batch_norm import store_statistics
from halfstep.ops.kernels.matmul import (
    column_sums,
    dot,
    elements,
    fitted,
    floats,
    load_transposed,
    output_tile,
    rounded,
    tile_count,
)
from halfstep.ops.kernels.opaque import opaque
from halfstep.ops.kernels.outer_products import gram
from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.launch import launch
from halfstep.ops.runtime.memory_layout import adjacent_channels, rows_of
from halfstep.ops.runtime.operands import FoldStatistics, FoldSums, FoldTerms, NormGradients, RankTerms
from halfstep.ops.tiles import Tiles

# Kernels that add up partial sums and reduce along the rows of a matrix. Small matrices come in many spans.
MANY_SPANS = {"SPANS": 32, "ROWS": 1, "COLUMNS": 64, "num_warps": 4, "maxnreg": 255}
FEW_SPANS = {"SPANS": 4, "ROWS": 2, "COLUMNS": 256, "num_warps": 4, "maxnreg": 255}
# W C. Up to this many inputs, a program takes all of them for a few outputs, and so has those outputs' statistics.
WHOLE_INPUTS = 256
WHOLE_PROJECTION = {"ROWS": 16, "num_stages": 2, "maxnreg": 255}
PROJECTION = {"ROWS": 64, "COLUMNS": 128, "DEPTH": 32, "num_warps": 8, "num_stages": 2, "maxnreg": 255}
# K is small and its sums are long, so narrow tiles spread them over many programs.
FACTORS = {"ROWS": 64, "COLUMNS": 64, "K_COLUMNS": 16, "DEPTH": 128, "num_warps": 4, "num_stages": 3, "maxnreg": 255}
INTERPRETED_AS_ON_A_GPU = 96  # with more inputs than this, the interpreter gets larger tiles


@triton.jit
def _load(pointer, row, column, rows, columns):
    offsets, inside = elements(row, column, rows, columns)
    return tl.load(pointer + offsets, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _store(pointer, row, column, rows, columns, value):
    offsets, inside = elements(row, column, rows, columns)
    tl.store(pointer + offsets, value, mask=inside)


@triton.jit
def _vector(pointer, index, length):
    return tl.load(pointer + index, mask=index < length, other=0.0)


@triton.jit
def _total(partials_ptr, row, column, rows, columns, spans, SPANS: tl.constexpr):
    """A tile of the sum of a (spans, rows, columns) tensor over its spans."""
    offsets, inside = elements(row, column, rows, columns)
    total = tl.zeros([SPANS, row.shape[0], column.shape[0]], tl.float32)
    for done in range(0, spans, SPANS):
        span = done + tl.arange(0, SPANS)[:, None, None]
        pointers = partials_ptr + span.to(tl.int64) * rows * columns + offsets[None, :, :]
        total += tl.load(pointers, mask=(span < spans) & inside[None, :, :], other=0.0)
    return tl.sum(total, 0)


@triton.jit
def vector_total(partials_ptr, index, length, spans, SPANS: tl.constexpr):
    total = tl.zeros([SPANS, index.shape[0]], tl.float32)
    for done in range(0, spans, SPANS):
        total += _load(partials_ptr, done + tl.arange(0, SPANS), index, spans, length)
    return tl.sum(total, 0)


@triton.jit
def _exact_dot(precise, rounded, total):
    """An fp32 product on tensor cores. TF32 holds a 16-bit value exactly, and any other in two pieces."""
    high = (precise.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    return tl.dot(high, rounded, tl.dot(precise - high, rounded, total))


@triton.jit(do_not_specialize=["count", "spans"])
def covariance_kernel(
    products_ptr, sums_ptr, shifts_ptr, covariance_ptr, centre_ptr, count, inputs, spans,
    SPANS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """C and ā, from (a − shift)ᵀ a. With one side shifted, a large mean is never squared."""
    row, column = output_tile(inputs, ROWS, COLUMNS)
    count = count.to(tl.float32)
    shifted_mean = tl.div_rn(vector_total(sums_ptr, row, inputs, spans, SPANS), count)
    shift = _vector(shifts_ptr, column, inputs)
    centre = shift + tl.div_rn(vector_total(sums_ptr, column, inputs, spans, SPANS), count)
    moment = tl.div_rn(_total(products_ptr, row, column, inputs, inputs, spans, SPANS), count)
    _store(covariance_ptr, row, column, inputs, inputs, moment - shifted_mean[:, None] * centre[None, :])
    tl.store(centre_ptr + column, centre, mask=(column < inputs) & (tl.min(row, 0) == 0))


@triton.jit(do_not_specialize=["count"])
def projection_kernel(
    weight_ptr, covariance_ptr, projected_ptr, centre_ptr, mean_ptr, variance_ptr,
    running_mean_ptr, running_variance_ptr, batches_ptr, count, inputs, outputs, momentum,
    WHOLE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """W C, computed transposed. With WHOLE rows of it, it also does the work of `fold_statistics_kernel`."""
    row, column = output_tile(inputs, ROWS, COLUMNS)
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    tl.assume(inputs > 0)
    for done in range(0, inputs, DEPTH):
        term = done + tl.arange(0, DEPTH)
        weight = tl.trans(_load(weight_ptr, row, term, outputs, inputs))
        total = _exact_dot(_load(covariance_ptr, column, term, inputs, inputs), weight, total)
    projected = tl.trans(total) + 0.0  # as in matmul.product
    _store(projected_ptr, row, column, outputs, inputs, projected)
    if WHOLE:
        weight = _load(weight_ptr, row, column, outputs, inputs)
        mean, variance = tl.sum(weight * _vector(centre_ptr, column, inputs)[None, :], 1), tl.sum(weight * projected, 1)
        store_statistics(
            mean_ptr, variance_ptr, running_mean_ptr, running_variance_ptr, batches_ptr,
            row, outputs, mean, variance, count.to(tl.float32), momentum,
        )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def fold_statistics_kernel(
    weight_ptr, projected_ptr, centre_ptr, mean_ptr, variance_ptr, running_mean_ptr, running_variance_ptr, batches_ptr,
    count, inputs, outputs, momentum,
    SPANS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    mean, variance = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, inputs, COLUMNS):
        column = done + tl.arange(0, COLUMNS)
        weight = _load(weight_ptr, row, column, outputs, inputs)
        mean += weight * _vector(centre_ptr, column, inputs)[None, :]
        variance += weight * _load(projected_ptr, row, column, outputs, inputs)
    store_statistics(
        mean_ptr, variance_ptr, running_mean_ptr, running_variance_ptr, batches_ptr,
        row, outputs, tl.sum(mean, 1), tl.sum(variance, 1), count.to(tl.float32), momentum,
    )  # fmt: skip


@triton.jit
def _inverse_std(variance_ptr, channel, channels, eps):
    return tl.rsqrt(_vector(variance_ptr, channel, channels) + eps)


@triton.jit(do_not_specialize=["spans"])
def fold_sums_kernel(
    products_ptr, sums_ptr, weight_ptr, centre_ptr, variance_ptr, drift_ptr,
    moments_ptr, grad_beta_ptr, grad_gamma_ptr, lengths_ptr, inputs, outputs, spans, eps,
    SPANS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """M, dβ and dγ, and the length of each row of W."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    grad_beta = vector_total(sums_ptr, row, outputs, spans, SPANS)
    along, squares = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, inputs, COLUMNS):
        column = done + tl.arange(0, COLUMNS)
        moment = _total(products_ptr, row, column, outputs, inputs, spans, SPANS)
        moment -= grad_beta[:, None] * _vector(centre_ptr, column, inputs)[None, :]
        _store(moments_ptr, row, column, outputs, inputs, moment)
        weight = _load(weight_ptr, row, column, outputs, inputs)
        along += weight * moment
        squares += weight * weight
    grad_gamma = tl.sum(along, 1)
    if drift_ptr is not None:
        grad_gamma += _vector(drift_ptr, row, outputs) * grad_beta
    tl.store(grad_beta_ptr + row, grad_beta, mask=row < outputs)
    tl.store(grad_gamma_ptr + row, grad_gamma * _inverse_std(variance_ptr, row, outputs, eps), mask=row < outputs)
    tl.store(lengths_ptr + row, tl.sqrt(tl.sum(squares, 1)), mask=row < outputs)


@triton.jit
def _k_and_t(gamma_ptr, variance_ptr, grad_gamma_ptr, channel, outputs, eps, per_row):
    inverse_std = _inverse_std(variance_ptr, channel, outputs, eps)
    k = _vector(gamma_ptr, channel, outputs) * inverse_std
    return k, k * inverse_std * (_vector(grad_gamma_ptr, channel, outputs) * per_row)


@triton.jit
def _scale_for(bound):
    """The power of two that brings a bound to just under 2^15, and its inverse."""
    exponent = tl.minimum(14 + 127 - ((bound.to(tl.int32, bitcast=True) >> 23) & 255), 60)
    return ((127 + exponent) << 23).to(tl.float32, bitcast=True), ((127 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["count"])
def factors_kernel(
    weight_ptr, moments_ptr, lengths_ptr, projected_ptr, centre_ptr, gamma_ptr, variance_ptr,
    grad_beta_ptr, grad_gamma_ptr, own_grad_beta_ptr, drift_ptr,
    grad_weight_ptr, direct_ptr, through_variance_ptr, offsets_ptr, unscale_ptr, count, inputs, outputs, eps, per_row,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, K_COLUMNS: tl.constexpr, DEPTH: tl.constexpr, maxnreg: tl.constexpr,
):  # fmt: skip
    """A tile of K, or of A and dW, with its share of the input gradient's constant term. K's are slow, and go first."""
    # With a tiny γ, A, K and t W would underflow in fp16, so each is scaled by a bound on its elements.
    a_bound, k_bound, tw_bound = (
        tl.zeros([1024], tl.float32),
        tl.zeros([1024], tl.float32),
        tl.zeros([1024], tl.float32),
    )
    for done in range(0, outputs, 1024):
        channel = done + tl.arange(0, 1024)
        ks, ts = _k_and_t(gamma_ptr, variance_ptr, grad_gamma_ptr, channel, outputs, eps, per_row)
        length = _vector(lengths_ptr, channel, outputs)
        a_bound = tl.maximum(a_bound, tl.abs(ks) * length)  # a NaN that this drops still reaches A and K
        tw_bound = tl.maximum(tw_bound, tl.abs(ts) * length)
        k_bound += tl.abs(ts) * length * length
    scale, unscale = _scale_for(tl.maximum(tl.max(a_bound, 0), tl.sum(k_bound, 0)))
    dtype: tl.constexpr = direct_ptr.dtype.element_ty
    if tl.program_id(0) == 0:
        tl.store(unscale_ptr, unscale)

    k_bands, k_strips = tl.cdiv(inputs, ROWS), tl.cdiv(inputs, K_COLUMNS)
    # The constant comes from the factors as they are rounded. From the exact ones it would not cancel their products.
    if tl.program_id(0) < k_bands * k_strips:
        band = tl.program_id(0) // k_strips
        k_row, k_column = output_tile(inputs, ROWS, K_COLUMNS)
        tw_scale, tw_unscale = _scale_for(tl.max(tw_bound, 0))
        total = tl.zeros([ROWS, K_COLUMNS], tl.float32)
        tl.assume(outputs > 0)
        for done in range(0, outputs, DEPTH):
            term = done + tl.arange(0, DEPTH)
            _, term_t = _k_and_t(gamma_ptr, variance_ptr, grad_gamma_ptr, term, outputs, eps, per_row)
            weighted = _load(weight_ptr, term, k_column, outputs, inputs) * (-tw_scale * term_t)[:, None]
            high = rounded(weighted, dtype)  # two pieces keep twice the bits
            low = rounded(weighted - high.to(tl.float32), dtype)
            transposed = load_transposed(weight_ptr, None, done, band * ROWS, outputs, inputs, DEPTH, ROWS)
            total = dot(transposed, high, dot(transposed, low, total))
        through_variance = rounded(total * tw_unscale * scale, dtype)
        _store(through_variance_ptr, k_row, k_column, inputs, inputs, through_variance)
        k_offset = column_sums(through_variance.to(tl.float32) * _vector(centre_ptr, k_row, inputs)[:, None])
        tl.store(offsets_ptr + band * inputs + k_column, -k_offset, mask=k_column < inputs)
    else:
        program, strips = tl.program_id(0) - k_bands * k_strips, tl.cdiv(inputs, COLUMNS)
        band = program // strips
        row, column = band * ROWS + tl.arange(0, ROWS), program % strips * COLUMNS + tl.arange(0, COLUMNS)
        k, t = _k_and_t(gamma_ptr, variance_ptr, grad_gamma_ptr, row, outputs, eps, per_row)
        mean_grad = _vector(grad_beta_ptr, row, outputs) * per_row
        weight = _load(weight_ptr, row, column, outputs, inputs)
        direct = rounded(weight * (scale * k)[:, None], dtype)
        _store(direct_ptr, row, column, outputs, inputs, direct)
        terms = direct.to(tl.float32) * mean_grad[:, None]
        grad_weight = _load(moments_ptr, row, column, outputs, inputs) * k[:, None]
        grad_weight -= _load(projected_ptr, row, column, outputs, inputs) * (t * count)[:, None]
        if drift_ptr is not None:  # over one rank's rows, the pre-norm gradient does not sum to zero
            pull = t * _vector(drift_ptr, row, outputs)
            terms += weight * (scale * pull)[:, None]
            leftover = k * (_vector(own_grad_beta_ptr, row, outputs) - mean_grad * count) - pull * count
            grad_weight += leftover[:, None] * _vector(centre_ptr, column, inputs)[None, :]
        _store(grad_weight_ptr, row, column, outputs, inputs, grad_weight)
        tl.store(offsets_ptr + (k_bands + band) * inputs + column, -column_sums(terms), mask=column < inputs)


def _options(tile: dict[str, Any], weight: Tensor) -> dict[str, Any]:
    inputs = weight.shape[1]
    if backend_of("conv", weight.device) != "triton-interpreter" or inputs <= INTERPRETED_AS_ON_A_GPU:
        return tile
    columns = min(512, triton.next_power_of_2(inputs))
    larger = {"SPANS": 2, "ROWS": 512, "COLUMNS": columns, "K_COLUMNS": columns, "DEPTH": 512}
    return {name: larger.get(name, size) for name, size in tile.items()}


def _over_spans(spans: int, weight: Tensor) -> dict[str, Any]:
    return _options(MANY_SPANS if spans >= MANY_SPANS["SPANS"] else FEW_SPANS, weight)


@opaque("running_mean", "running_variance", "batches", x=adjacent_channels)
def statistics(
    x: Tensor,
    weight: Tensor,
    tiles: Tiles,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    batches: Tensor | None,
    momentum: float,
) -> FoldStatistics:
    """Finds the statistics of a convolution's result from its input alone, and updates the running ones.

    Args:
        x: Half (N, I, H, W). It may be a view of every n-th pixel.
        weight: (O, I, 1, 1), in the type of `x`.
        tiles: The tile sizes.
        running_mean, running_variance, batches, momentum: The fields of RunningStatistics.

    Returns:
        The statistics, with the two terms of theirs that backward needs again.
    """
    rows, (outputs, inputs), device = rows_of(x), weight.shape[:2], x.device
    partials = gram(x, tiles)
    covariance, centre, projected = floats(x, inputs, inputs), floats(x, inputs), floats(x, outputs, inputs)
    mean, variance, spans = floats(x, outputs), floats(x, outputs), len(partials[0])
    options = _over_spans(spans, weight)
    grid = (tile_count(options, inputs, inputs),)
    launch(covariance_kernel, grid, device, *partials, covariance, centre, rows, inputs, spans, **options)
    is_whole = inputs <= WHOLE_INPUTS
    columns, depth = fitted(WHOLE_INPUTS, inputs), fitted(tiles.depth, 64) // 2  # fp32 terms take twice the room
    whole = WHOLE_PROJECTION | {"COLUMNS": columns, "DEPTH": depth, "num_warps": min(8, columns // 16)}
    options = _options(whole if is_whole else PROJECTION, weight)
    rest = (centre, mean, variance, running_mean, running_variance, batches, rows, inputs, outputs, momentum)
    grid = (tile_count(options, outputs, inputs),)
    launch(projection_kernel, grid, device, weight, covariance, projected, *rest, WHOLE=is_whole, **options)
    if not is_whole:
        options = _options(FEW_SPANS, weight)
        grid = (triton.cdiv(outputs, options["ROWS"]),)
        launch(fold_statistics_kernel, grid, device, weight, projected, *rest, **options)
    return FoldStatistics(mean, variance, centre, projected)


@opaque()
def gradient_sums(
    products: Tensor, sums: Tensor, weight: Tensor, centre: Tensor, variance: Tensor, drift: Tensor | None, eps: float
) -> FoldSums:
    """Adds up backward's first pass over the pixels.

    Args:
        products, sums: From `fold.gradient_products`.
        weight, eps: As given to `fold.convolve`.
        centre: fp32 (I,), from `statistics`.
        variance: fp32 (O,), as forward normalised with.
        drift: In a synced norm, fp32 (O,): this rank's mean less the pooled one. Otherwise None.

    Returns:
        The sums over this rank's pixels.
    """
    outputs, inputs = weight.shape[:2]
    moments = floats(weight, outputs, inputs)
    grad_beta, grad_gamma, lengths = (floats(weight, outputs) for _ in range(3))
    options = _over_spans(len(products), weight)
    launch(
        fold_sums_kernel, (triton.cdiv(outputs, options["ROWS"]),), weight.device,
        products, sums, weight, centre, variance, drift, moments, grad_beta, grad_gamma, lengths,
        inputs, outputs, len(products), eps, **options,
    )  # fmt: skip
    return FoldSums(grad_beta, grad_gamma, moments, lengths)


class Factors(NamedTuple):
    """The input's gradient is `(grad · A + x · K + offset) × unscale`."""

    grad_weight: Tensor  # fp32 (O, I)
    direct: Tensor  # half (O, I): A
    through_variance: Tensor  # half (I, I): K
    offsets: Tensor  # fp32 (bands, I), whose sum is the offset
    unscale: Tensor  # fp32 (1,)


def factors(
    weight: Tensor,
    terms: FoldTerms,
    sums: NormGradients,
    synced: RankTerms | None,
    rows: int,
    eps: float,
    per_row: float,
) -> Factors:
    """dW, and the small operands of the input's gradient over `rows` pixels. The rest is as in `fold.gradients`."""
    outputs, inputs = weight.shape[:2]
    options = _options(FACTORS, weight)
    k_bands, a_bands = triton.cdiv(inputs, options["ROWS"]), triton.cdiv(outputs, options["ROWS"])
    programs = k_bands * triton.cdiv(inputs, options["K_COLUMNS"]) + tile_count(options, outputs, inputs)
    results = Factors(
        floats(weight, outputs, inputs),
        weight.new_empty(outputs, inputs),
        weight.new_empty(inputs, inputs),
        floats(weight, k_bands + a_bands, inputs),
        floats(weight, 1),
    )
    launch(
        factors_kernel, (programs,), weight.device,
        weight, *terms, *sums, *(synced or (None, None)), *results, rows, inputs, outputs, eps, per_row, **options,
    )  # fmt: skip
    return results
