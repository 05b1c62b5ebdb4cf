"""Runs each launch at once, or records it in the graph that is being captured.

torch's own CUDAGraph still manages the pools, and the stub enforces the rules of a capture. As on a real card, a replay
runs none of the program's Python, and holds addresses without keeping their tensors alive.
"""

import bisect
import ctypes
import os
from dataclasses import dataclass, field

import torch
from torch.multiprocessing.reductions import StorageWeakRef

IS_DRY = os.environ["SIMULATED_GPU_DRY"] == "1"

_clock = ctypes.c_double.in_dll(ctypes.CDLL(None), "simulated_clock")
_recording = None


@dataclass
class Recording:
    stream: int
    launches: list = field(default_factory=list)
    storages: dict = field(default_factory=dict)  # that the launches use, by address

    def keep_only_inputs(self):
        """Memory in a graph's pool stays reserved for it. Anything else is an input, which its owner must keep."""
        segments = [each for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) != (0, 0)]
        edges = sorted(edge for each in segments for edge in (each["address"], each["address"] + each["total_size"]))
        self.storages = {at: storage for at, storage in self.storages.items() if bisect.bisect(edges, at) % 2 == 0}

    def replay(self):
        if any(storage.expired() for storage in self.storages.values()):
            raise RuntimeError("the graph uses a tensor that has been freed")
        for work, milliseconds in self.launches:
            _run(work, milliseconds)


def is_captured():
    return _recording is not None and _recording.stream == torch.cuda.current_stream().cuda_stream


def submit(work, tensors, milliseconds=1.0):
    """Launches `work`, which uses the memory of `tensors` through `on_host`."""
    if not is_captured():
        _run(work, milliseconds)
        return
    _recording.launches.append((work, milliseconds))
    for storage in (tensor.untyped_storage() for tensor in tensors if tensor.is_cuda and tensor.numel()):
        _recording.storages[storage.data_ptr()] = StorageWeakRef(storage)


def _run(work, milliseconds):
    _clock.value += milliseconds
    if not IS_DRY:
        with torch.no_grad(), torch._C._DisableAutocast():
            work()


def on_host(tensor):
    """The same memory as a CPU tensor that does not keep it alive, like a kernel's pointer."""
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def install():
    native = torch.cuda.CUDAGraph
    native_begin, native_end, native_replay = native.capture_begin, native.capture_end, native.replay

    def capture_begin(graph, *args, **options):
        global _recording
        native_begin(graph, *args, **options)
        graph.recording = _recording = Recording(torch.cuda.current_stream().cuda_stream)

    def capture_end(graph):
        global _recording
        _recording = None
        native_end(graph)
        graph.recording.keep_only_inputs()

    def replay(graph):
        native_replay(graph)
        graph.recording.replay()

    native.capture_begin, native.capture_end, native.replay = capture_begin, capture_end, replay
