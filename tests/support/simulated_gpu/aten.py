"""Replaces each of torch's CUDA kernels by its CPU kernel, on the same addresses.

Everything above the kernels stays torch's own: the allocator, autograd's threads, autocast and the checks for syncs.
"""

import functools
import warnings
from numbers import Number

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.support.simulated_gpu.graphs import IS_DRY, is_captured, on_host, submit

aten = torch.ops.aten

# These launch nothing, or nothing but a copy, so they stay as they are.
NATIVE = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "record_stream", "is_pinned", "is_set_to"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("copy_", "_local_scalar_dense", "_fused_sdp_choice", "_use_cudnn_ctc_loss"),
}
# The host waits for these, to learn a size or an answer.
SYNCING = {
    *("nonzero", "masked_select", "equal", "bincount", "repeat_interleave"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}
# These take indices from the host too. The host then waits, as it does for a mask.
INDEXING = {"index", "index_put_", "_index_put_impl_"}

_TENSOR = torch._C.TensorType.get()
_library = torch.library.Library("aten", "IMPL")
_native_copy = torch.library.get_kernel(aten.copy_.default, "CUDA")
_native_item = torch.library.get_kernel(aten._local_scalar_dense.default, "CUDA")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class StandIn:
    """The CUDA kernel of one op."""

    def __init__(self, op):
        self.op, self.name = op, op.overloadpacket.__name__
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.returns = op._schema.returns
        self.written = [
            (position, argument.name)
            for position, argument in enumerate(op._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.dry_results = {}

    def __call__(self, *args, **options):
        targets = [args[position] if position < len(args) else options[name] for position, name in self.written]
        self._check_devices(args, options, targets)
        device = self._device_of(args, options)
        with torch.no_grad(), torch._C._DisableAutocast():
            if targets and all(result.alias_info for result in self.returns):
                return self._write_in_place(args, options, targets, device)
            return self._make_results(args, options, device)

    def on_cpu(self, *args, **options):
        # torch hands a number in a tensor's place back as a number, which takes another overload.
        kinds = (argument.type for argument in self.op._schema.arguments)
        if any(isinstance(value, Number) and kind == _TENSOR for value, kind in zip(args, kinds, strict=False)):
            return self.op.overloadpacket(*args, **options)
        return AS_ON_A_GPU.get(self.op, self.op)(*args, **options)

    def _check_devices(self, args, options, targets):
        # A CPU tensor with no dimensions is taken as a number.
        on_cpu = [tensor for tensor in tensors_in((args, options)) if tensor.is_cpu and tensor.ndim]
        on_cpu += [tensor for tensor in tensors_in(targets) if tensor.is_cpu]
        if self.name in INDEXING:
            if on_cpu or any(index.dtype == torch.bool for index in tensors_in(args[1])):
                torch.cuda.current_stream().synchronize()
        elif on_cpu:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.op} found cuda and cpu")
        elif self.name in SYNCING:
            torch.cuda.current_stream().synchronize()

    def _device_of(self, args, options):
        devices = {tensor.device for tensor in tensors_in((args, options)) if tensor.is_cuda}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.op} found {devices}")
        return devices.pop() if devices else options["device"]

    def _write_in_place(self, args, options, targets, device):
        self._resize_outs(args, options, device)
        arguments = None if IS_DRY else tree_map(_to_host, (args, options))
        submit(functools.partial(self._compute, arguments, device), tensors_in((args, options)))
        if not self.returns:
            return None
        return targets[0] if len(self.returns) == 1 else tuple(targets)

    def _resize_outs(self, args, options, device):
        """An `out=` with no elements takes the result's shape."""
        outs = [name for _, name in self.written if isinstance(options.get(name), Tensor)]
        if all(options[name].numel() for name in outs):
            return
        results = self._probe(tree_map(_to_host, (args, options)), device)
        for name, result in zip(outs, tensors_in(results), strict=True):
            options[name].resize_(result.shape)

    def _make_results(self, args, options, device):
        arguments = tree_map(_to_host, (args, options))
        is_deferred = IS_DRY or is_captured()
        results = self._probe(arguments, device) if is_deferred else self._compute(arguments, device)
        outputs = tree_map_only(Tensor, lambda result: torch.empty_like(result, device=device), results)
        places = [_to_host(output) for output in tensors_in(outputs)]
        ready = None if is_deferred else results

        def work():
            values = self._compute(arguments, device) if is_deferred else ready
            for place, value in zip(places, tensors_in(values), strict=True):
                place.copy_(value)

        submit(work, tensors_in((args, options, outputs)))
        return outputs

    def _compute(self, arguments, device):
        args, options = arguments
        if not self.is_random:
            return self.on_cpu(*args, **options)
        # The draws follow from the card's generator, and leave the host's alone.
        generator = options.get("generator") or torch.cuda.default_generators[device.index or 0]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())))
            generator.set_offset(generator.get_offset() + 4)
            return self.on_cpu(*args, **_without_generator(options))

    def _probe(self, arguments, device):
        """Results of the right shapes and layouts, for when the arguments hold no values yet."""
        needs_values = self.name in SYNCING | INDEXING
        if not IS_DRY or needs_values:
            make_up = torch.ones_like if IS_DRY and self.name not in INDEXING else torch.zeros_like
            args, options = tree_map_only(Tensor, lambda tensor: make_up(tensor, device="cpu"), arguments)
            with torch.random.fork_rng([]):
                return self.on_cpu(*args, **_without_generator(options))
        # Meta kernels are slow, and a run repeats its shapes.
        key = repr(tree_map_only(Tensor, lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype), arguments))
        if key not in self.dry_results:
            args, options = arguments
            self.dry_results[key] = self.on_cpu(*args, **_without_generator(options))
        return self.dry_results[key]


def _to_host(value):
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("meta" if IS_DRY else "cpu")
    if not isinstance(value, Tensor):
        return value
    if not value.is_cuda:
        return value.clone()  # a launch takes host values as they are now
    if IS_DRY:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return on_host(value)


def _without_generator(options):
    return options | {"generator": None} if "generator" in options else options


# Where a GPU's kernel does more than the CPU's


def _on_tensor_cores(op):
    """Accumulates in fp32, and answers channels-last with channels-last, as cuDNN and cuBLAS do."""

    def compute(*args, **options):
        tensors = tensors_in(args)
        dtype = tensors[0].dtype
        if any(tensor.dtype != dtype for tensor in tensors):
            raise RuntimeError(f"{op} expected one dtype, and got {[tensor.dtype for tensor in tensors]}")
        layouts = {suggest_memory_format(tensor) for tensor in tensors}
        is_channels_last = torch.channels_last in layouts and dtype != torch.float64

        def narrow(result):
            layout = torch.channels_last if is_channels_last and result.ndim == 4 else torch.contiguous_format
            return result.to(dtype).contiguous(memory_format=layout)

        wide = torch.promote_types(dtype, torch.float32)
        results = op(*tree_map_only(Tensor, lambda tensor: tensor.to(wide), args), **options)
        return tree_map_only(Tensor, narrow, results)

    return compute


def _cudnn_batch_norm(x, weight, bias, mean, var, training, momentum, eps):
    reserve = x.new_empty(0, dtype=torch.uint8)
    return *aten.native_batch_norm(x, weight, bias, mean, var, training, momentum, eps), reserve


def _cudnn_batch_norm_backward(x, grad, weight, mean, var, saved_mean, saved_invstd, eps, reserve):
    return aten.native_batch_norm_backward(grad, x, weight, mean, var, saved_mean, saved_invstd, True, eps, [True] * 3)


def _softmax(op):
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op):
    return lambda grad, output, dim, dtype: op(grad, output, dim, grad.dtype).to(dtype)


_PRODUCTS = (aten.convolution.default, aten.convolution_backward.default, aten.mm.default, aten.addmm.default)
_SOFTMAX_BACKWARDS = (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
AS_ON_A_GPU = {
    **{op: _on_tensor_cores(op) for op in _PRODUCTS},
    **{op: _softmax(op) for op in (aten._softmax.default, aten._log_softmax.default)},
    **{op: _softmax_backward(op) for op in _SOFTMAX_BACKWARDS},
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: _cudnn_batch_norm_backward,
}


# Copies


def _copy(keys, target, source, non_blocking=False):
    stays_on_card = target.is_cuda and source.is_cuda
    if stays_on_card or (is_captured() and non_blocking and (target.is_pinned() or source.is_pinned())):
        work = None if IS_DRY else functools.partial(on_host(target).copy_, on_host(source))
        submit(work, [target, source])
        return target
    _native_copy.call_boxed(keys, target, source, non_blocking)  # with its syncs, down to the stub's cudaMemcpyAsync
    return target.fill_(1) if IS_DRY and target.is_cpu else target


def _dry_item(keys, tensor):
    return type(_native_item.call_boxed(keys, tensor))(1)


def _ops_with_cuda_kernels():
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, overloaded = qualified.partition("::")
        name, _, overload = overloaded.partition(".")
        if namespace != "aten" or name in NATIVE:
            continue
        # A convolution is taken whole, before torch asks cuDNN how to run it.
        if overloaded == "convolution" or torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA"):
            yield getattr(getattr(aten, name), overload or "default")


def install():
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for op in _ops_with_cuda_kernels():
            _library.impl(op, StandIn(op), "CUDA")
        _library.impl(aten.copy_.default, _copy, "CUDA", with_keyset=True)
        if IS_DRY:
            _library.impl(aten._local_scalar_dense.default, _dry_item, "CUDA", with_keyset=True)
