"""A traced step, compiled by Inductor and bound to the tensors that it works on."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor
from torch import Tensor, fx

from riemgame.compiled.cuda_graph import CudaGraphed
from riemgame.compiled.trace import Trace
from riemgame.errors import CompileError

Function = Callable[..., Sequence[Tensor]]

# A step this small costs less than the call that launches it, so `run` launches several at once.
TINY_TENSOR, UNROLLED_NODES, MOST_UNROLLED, LEAST_RUN = 64, 2400, 16, 2000


class Program:
    """Runs one trace. Inputs that came from `given` are taken anew from each call; the others stay bound."""

    def __init__(self, trace: Trace, given: Sequence[Any]) -> None:
        positions = {id(value): position for position, value in enumerate(given)}
        self._fresh = [
            (index, positions[id(t)]) for index, t in enumerate(trace.inputs) if id(t) in positions
        ]
        self._bound: list[Any] = [None if id(tensor) in positions else tensor for tensor in trace.inputs]
        self.module = trace.module
        self._values = [
            v for node in self.module.graph.nodes if isinstance(v := node.meta.get("val"), Tensor)
        ]
        self._devices = {value.device for value in self._values}
        self._written = _written(self.module)
        self._function = self._compile(self.module, trace.inputs)
        self._unrolled: Function | None = None
        self._unroll = min(MOST_UNROLLED, UNROLLED_NODES // len(self.module.graph.nodes))
        if any(math.prod(value.shape) > TINY_TENSOR for value in self._values):
            self._unroll = 1
        self._graphed = None
        if len(self._devices) == 1 and trace.inputs[0].is_cuda:
            self._graphed = CudaGraphed(self._function, self._written)

    def __call__(self, given: Sequence[Any], times: int = 1) -> Sequence[Tensor]:
        """Take `times` steps, and return the outputs of the last."""
        inputs = self._bound.copy()
        for index, position in self._fresh:
            inputs[index] = given[position]
        if self._graphed is not None:
            return self._graphed(*inputs, times=times)
        if self._unroll > 1 and (times >= LEAST_RUN or (self._unrolled and times > self._unroll)):
            self._unrolled = unrolled = self._unrolled or self._compile(
                _repeated(self.module, self._unroll), inputs
            )
            for _ in range((times - 1) // self._unroll):
                unrolled(*inputs)
            times = (times - 1) % self._unroll + 1
        function = self._function
        for _ in range(times - 1):
            function(*inputs)
        return function(*inputs)

    def _compile(self, module: fx.GraphModule, inputs: list[Tensor]) -> Function:
        on_cpu = all(device.type == "cpu" for device in self._devices)
        # Inductor's own random numbers are slow on a CPU.
        options = {"fallback_random": on_cpu, "size_asserts": False}
        try:
            return torch._inductor.standalone_compile(
                fx.GraphModule(module, _copied(module, 1)),
                [tensor.detach() for tensor in inputs],
                dynamic_shapes="from_example_inputs",
                options={"config_patches": options},
            )
        except Exception as error:
            raise CompileError(
                "Inductor cannot compile the step. It needs a C++ compiler on a CPU, and Triton on a GPU; "
                f"opt.step works without them. The cause: {type(error).__name__}: {error}"
            ) from error


def _repeated(module: fx.GraphModule, times: int) -> fx.GraphModule:
    return fx.GraphModule(module, _copied(module, times))


def _copied(module: fx.GraphModule, times: int) -> fx.Graph:
    """The graph `times` times over, on the same inputs, with the outputs of the last."""
    graph = fx.Graph()
    inputs = {node: graph.placeholder(node.name) for node in module.graph.find_nodes(op="placeholder")}
    outputs = [graph.graph_copy(module.graph, dict(inputs)) for _ in range(times)]
    graph.output(outputs[-1])
    return graph


def _written(module: fx.GraphModule) -> set[int]:
    """The inputs that the graph may write to, directly or through a view."""
    storages = set()
    for node in module.graph.nodes:
        for argument, value in zip(
            getattr(getattr(node.target, "_schema", None), "arguments", ()), node.args, strict=False
        ):
            if (argument.alias_info and argument.alias_info.is_write) or "running_" in argument.name:
                nodes = value if isinstance(value, list | tuple) else [value]
                storages |= {n.meta["val"].untyped_storage()._cdata for n in nodes if isinstance(n, fx.Node)}
    inputs = module.graph.find_nodes(op="placeholder")
    return {
        index for index, node in enumerate(inputs) if node.meta["val"].untyped_storage()._cdata in storages
    }
