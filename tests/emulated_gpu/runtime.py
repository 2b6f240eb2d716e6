"""`torch.cuda` for the emulated device: its properties, streams, graphs and counters."""

import contextlib
import ctypes
import logging
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from filelock import FileLock

native = torch.ops.emulated_gpu
GPU = torch.device("cuda", 0)
PROPERTIES = SimpleNamespace(
    name="emulated NVIDIA H100",
    uuid="0",
    gcnArchName="",
    major=9,
    minor=0,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)
SYNC_DEBUG_MODES = ["default", "warn", "error"]

state = SimpleNamespace(graph=None)
"""The graph that is being captured, and the variables that device.cpp shares, such as `launches` and `waits`."""


class Stream:
    """All work is done by the time that its call returns, so streams and events have nothing to order."""

    cuda_stream = 0

    def __init__(self, device=GPU):
        self.device = device

    def record_event(self):
        return SimpleNamespace(query=lambda: True)

    def synchronize(self):
        native.wait_for_device("synchronize")


class Graph:
    """Work that was recorded and not done: runs of device.cpp's nodes, with Triton kernels between them."""

    def __init__(self):
        self._work, self._spans, self._next_node = [], [], 0

    def add(self, launch):
        self._add_nodes()
        self._work.append(launch)

    def replay(self):
        for launch in self._work:
            launch()

    @contextlib.contextmanager
    def capture(self, pool=None, stream=None, capture_error_mode="global"):
        torch.cuda.synchronize()
        self._next_node = native.node_count()
        state.graph, state.capturing.value = self, True
        try:
            yield
        finally:
            state.graph, state.capturing.value = None, False
            self._add_nodes()

    def _add_nodes(self):
        first, self._next_node = self._next_node, native.node_count()
        self._spans.append((first, self._next_node))
        self._work.append(partial(native.replay, first, self._next_node))

    def __del__(self, release=lambda span: native.release(*span)):
        for span in self._spans:
            release(span)


def launch(kernel):
    """Run a kernel that is not ATen's, or record it if a graph is being captured."""

    def counted():
        state.launches.value += 1
        kernel()

    counted() if state.graph is None else state.graph.add(counted)


def install(cache):
    library = ctypes.CDLL(_build(cache / "build"))
    for name in ("launches", "waits", "sync_debug_mode", "capturing", "lacks_float64"):
        setattr(state, name, ctypes.c_long.in_dll(library, name))
    native.install()
    _replace_torch_cuda()
    _add_cudnn_batch_norm()
    _use_gloo_for_nccl()


def _build(folder):
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it finds no CUDA runtime, and needs none
    from torch.utils.cpp_extension import load

    folder.mkdir(parents=True, exist_ok=True)
    source = str(Path(__file__).with_name("device.cpp"))
    with FileLock(folder / "build.lock"):  # unlike torch's own lock, this one ends with a process that is killed
        (folder / "lock").unlink(missing_ok=True)
        return load("emulated_gpu", source, ["-std=c++20", "-O1"], build_directory=str(folder), is_python_module=False)


def _set_sync_debug_mode(mode):
    warnings.warn("Synchronization debug mode is a prototype feature", UserWarning, stacklevel=2)  # as torch does
    state.sync_debug_mode.value = SYNC_DEBUG_MODES.index(mode) if isinstance(mode, str) else mode


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """`deepcopy` calls it, and torch's own goes straight to CUDA's allocator."""
    if not storage.is_cuda:
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8, device=GPU).set_(storage).clone().untyped_storage()


def _replace_torch_cuda():
    stream = Stream()
    # Each is a function of its own, since Dynamo tells them apart by identity.
    replacements = {
        "_initialized": True,
        "_lazy_init": lambda: None,
        "init": lambda: None,
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "_exchange_device": lambda index: 0,
        "_maybe_exchange_device": lambda index: 0,
        "get_device_properties": lambda device=None: PROPERTIES,
        "default_generators": (native.generator(),),
        "empty_cache": lambda: None,
        "synchronize": lambda device=None: stream.synchronize(),
        "get_sync_debug_mode": lambda: state.sync_debug_mode.value,
        "set_sync_debug_mode": _set_sync_debug_mode,
        "Stream": Stream,
        "current_stream": lambda device=None: stream,
        "CUDAGraph": Graph,
        "graph": Graph.capture,
        "graph_pool_handle": lambda: (0, 1),
        "is_current_stream_capturing": lambda: state.graph is not None,
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    for name in ("_lazy_init", "current_device", "device_count"):
        setattr(torch.cuda.random, name, replacements[name])
    torch._C._cuda_getDevice = lambda: 0
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._cuda_isCurrentStreamCapturing = lambda: state.graph is not None
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device=GPU
    )
    torch.UntypedStorage.clone = _clone_storage
    torch.backends.cudnn.is_acceptable = lambda tensor: False


def _add_cudnn_batch_norm():
    """CPU kernels for these two operators, which the emulated device then calls like any other."""

    def forward(x, weight, bias, mean, variance, training, momentum, eps):
        results = torch.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
        return *results, x.new_empty(0, dtype=torch.uint8)

    def backward(x, seed, weight, mean, variance, batch_mean, batch_variance, eps, reserve):
        statistics = mean, variance, batch_mean, batch_variance
        return torch.ops.aten.native_batch_norm_backward(seed, x, weight, *statistics, True, eps, [True] * 3)

    torch.library.impl("aten::cudnn_batch_norm", "cpu", forward)
    torch.library.impl("aten::cudnn_batch_norm_backward", "cpu", backward)


def _use_gloo_for_nccl():
    start = dist.init_process_group
    dist.init_process_group = lambda backend=None, **options: start("gloo", **options)
