"""Replaying a compiled function as a CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class CudaGraphed:
    """Calls `function` as it is once, which loads its kernels, and from then on replays it.

    A graph reads fixed addresses. Inputs that stay at theirs are used in place; one that is seen to move,
    such as a batch, gets a buffer of its own, which is copied back if the function writes to it.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], written: set[int]) -> None:
        self._function, self._written = function, written
        self._graph: torch.cuda.CUDAGraph | None = None
        self._addresses: dict[int, int] | None = None
        self._buffers: dict[int, Tensor] = {}
        self._outputs: Sequence[Tensor] = ()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._addresses is None:
            self._addresses = {index: tensor.data_ptr() for index, tensor in enumerate(inputs)}
            return self._function(*inputs)
        for index in [index for index, address in self._addresses.items() if inputs[index].data_ptr() != address]:
            del self._addresses[index]
            self._buffers[index] = _buffer_like(inputs[index])
            self._graph = None
        for index, buffer in self._buffers.items():
            _flat(buffer).copy_(_flat(inputs[index]))
        if self._graph is None:
            self._capture([self._buffers.get(index, tensor) for index, tensor in enumerate(inputs)])
        assert self._graph is not None
        self._graph.replay()
        for index in self._written & self._buffers.keys():
            inputs[index].copy_(self._buffers[index])
        return [output.clone() for output in self._outputs]

    def _capture(self, inputs: list[Tensor]) -> None:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a loader that pins memory, may go on calling CUDA meanwhile.
        with torch.cuda.device(inputs[0].device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._outputs = self._function(*inputs)
        self._graph = graph


def _buffer_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _flat(tensor: Tensor) -> Tensor:
    """The tensor without the dimensions that only repeat it, into which nothing can be copied."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]
