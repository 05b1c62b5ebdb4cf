"""Replaces each of torch's CUDA kernels by its CPU kernel, on the same addresses.

Everything above the kernels stays torch's own: the allocator, autograd's threads, autocast and the checks for syncs.
"""

import ctypes
import functools
import warnings
from numbers import Number

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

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
_take_last_error = ctypes.CDLL(None).cudaGetLastError
_library = torch.library.Library("aten", "IMPL")
_native_copy = torch.library.get_kernel(aten.copy_.default, "CUDA")
_native_item = torch.library.get_kernel(aten._local_scalar_dense.default, "CUDA")


def tensors_in(tree):
    """torch's pytree would take most of a dry run's time."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        return tensors_in([*tree.values()])
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in tensors_in(branch)]
    return []


def map_tensors(function, tree):
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {name: map_tensors(function, branch) for name, branch in tree.items()}
    if type(tree) in (list, tuple):  # not a torch.Size
        return type(tree)(map_tensors(function, branch) for branch in tree)
    return tree


class StandIn:
    """The CUDA kernel of one op."""

    def __init__(self, op):
        self.op, self.name = op, op.overloadpacket.__name__
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        arguments, self.returns = op._schema.arguments, op._schema.returns
        self.tensor_positions = [position for position, each in enumerate(arguments) if each.type == _TENSOR]
        self.written = [(position, each.name) for position, each in enumerate(arguments) if _is_written(each)]
        self.returns_its_targets = self.written and all(result.alias_info for result in self.returns)
        self.dry_results = {}

    def __call__(self, *args, **options):
        tensors = tensors_in((args, options))
        targets = [args[position] if position < len(args) else options[name] for position, name in self.written]
        device = self._checked_device(tensors, targets) or options["device"]
        torch.cuda.check_error(_take_last_error())  # as each of torch's launches does
        if self.name in SYNCING or (self.name in INDEXING and any(map(_needs_the_host, tensors_in(args[1])))):
            torch.cuda.current_stream().synchronize()
        with torch.no_grad(), torch._C._DisableAutocast():
            if not self.returns_its_targets:
                return self._make_results(args, options, tensors, device)
            self._write_in_place(args, options, tensors, device)
        if not self.returns:
            return None
        return targets[0] if len(self.returns) == 1 else tuple(targets)

    def _checked_device(self, tensors, targets):
        # A CPU tensor with no dimensions is taken as a number.
        checked = [tensor for tensor in tensors if tensor.is_cuda or (tensor.ndim and self.name not in INDEXING)]
        devices = {tensor.device for tensor in checked + tensors_in(targets)}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.op} found {devices}")
        return devices.pop() if devices else None

    def _write_in_place(self, args, options, tensors, device):
        outs = [options[name] for _, name in self.written if isinstance(options.get(name), Tensor)]
        if not all(out.numel() for out in outs):  # such an `out=` takes the result's shape
            for out, result in zip(outs, tensors_in(self._probe(args, options)), strict=True):
                out.resize_(result.shape)
        arguments = None if IS_DRY else _for_the_cpu(args, options)
        submit(lambda: self._compute(arguments, device), tensors)

    def _make_results(self, args, options, tensors, device):
        arguments = None if IS_DRY else _for_the_cpu(args, options)
        is_deferred = IS_DRY or is_captured()
        results = self._probe(args, options) if is_deferred else self._compute(arguments, device)
        outputs = map_tensors(lambda result: torch.empty_like(result, device=device), results)
        places = None if IS_DRY else [on_host(output) for output in tensors_in(outputs)]
        ready = None if is_deferred else results

        def work():
            values = self._compute(arguments, device) if is_deferred else ready
            for place, value in zip(places, tensors_in(values), strict=True):
                place.copy_(value)

        # A convolution's made-up time goes by its filter, so that `ops.conv=auto` chooses the stem's 4×4 form too.
        milliseconds = args[1].shape[-1] if self.name == "convolution" else 1.0
        submit(work, tensors + tensors_in(outputs), milliseconds)
        return outputs

    def _compute(self, arguments, device):
        args, options = arguments
        if not self.is_random:
            return self._on_cpu(args, options)
        # The draws follow from the card's generator, and leave the host's alone.
        generator = options.get("generator") or torch.cuda.default_generators[device.index or 0]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())))
            generator.set_offset(generator.get_offset() + 4)
            return self._on_cpu(args, options)

    def _probe(self, args, options):
        """Results of the right shapes and layouts, for when the arguments hold no values."""
        if not IS_DRY or self.name in SYNCING | INDEXING:
            with torch.random.fork_rng([]):
                return self._on_cpu(*_blanks(args, options, "cpu"))
        # Meta kernels are slow, and a run repeats its shapes.
        key = repr(map_tensors(lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype), (args, options)))
        if key not in self.dry_results:
            self.dry_results[key] = self._on_cpu(*_blanks(args, options, "meta"))
        return self.dry_results[key]

    def _on_cpu(self, args, options):
        if "generator" in options:
            options = options | {"generator": None}
        # torch hands a number in a tensor's place back as a number, which takes another overload.
        if any(isinstance(args[position], Number) for position in self.tensor_positions if position < len(args)):
            return self.op.overloadpacket(*args, **options)
        return AS_ON_A_GPU.get(self.op, self.op)(*args, **options)


def _is_written(argument):
    return argument.alias_info is not None and argument.alias_info.is_write


def _needs_the_host(index):
    return index.is_cpu or index.dtype == torch.bool


def _for_the_cpu(args, options):
    # A launch takes the host's values as they are now.
    args, options = map_tensors(lambda tensor: on_host(tensor) if tensor.is_cuda else tensor.clone(), (args, options))
    return args, _on_device(options, "cpu")


def _blanks(args, options, device):
    def blank(tensor):
        if device == "meta":
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        return torch.zeros_like(tensor, device=device)

    args, options = map_tensors(blank, (args, options))
    return args, _on_device(options, device)


def _on_device(options, device):
    return options | {"device": torch.device(device)} if options.get("device") else options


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
        results = op(*map_tensors(lambda tensor: tensor.to(wide), args), **options)
        return map_tensors(narrow, results)

    return compute


def _cudnn_batch_norm(x, weight, bias, mean, var, training, momentum, eps):
    # The CPU's sums over a channels-last input are far less exact than cuDNN's.
    y, *saved = aten.native_batch_norm(x.contiguous(), weight, bias, mean, var, training, momentum, eps)
    return y.contiguous(memory_format=suggest_memory_format(x)), *saved, x.new_empty(0, dtype=torch.uint8)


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
