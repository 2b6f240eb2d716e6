"""A traced step, compiled by Inductor and bound to the tensors that it works on."""

import _signal  # type: ignore[import-not-found, unused-ignore]
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor
from torch import Tensor, fx

from riemgame.compiled.cuda_graph import CudaGraphed
from riemgame.compiled.passes import repeated, written_inputs
from riemgame.compiled.trace import Trace
from riemgame.errors import CompileError

Function = Callable[..., Sequence[Tensor]]

# A step on tensors this small costs less than the call that launches it, so a long run launches several at once.
TINY_TENSOR, UNROLLED_NODES, MOST_UNROLLED, LEAST_RUN = 64, 2400, 16, 2000
# Up to this size, waking a second thread costs more than it gains.
SMALL_TENSOR = 1 << 15


class Program:
    """Runs one trace. Inputs that came from `given` are taken anew from each call; the others stay bound."""

    def __init__(self, trace: Trace, given: Sequence[Any]) -> None:
        positions = {id(value): position for position, value in enumerate(given)}
        self._fresh = [(index, positions[id(t)]) for index, t in enumerate(trace.inputs) if id(t) in positions]
        self._bound: list[Any] = [None if id(tensor) in positions else tensor for tensor in trace.inputs]
        self.module = module = trace.module
        values = [value for node in module.graph.nodes if isinstance(value := node.meta.get("val"), Tensor)]
        devices = {value.device for value in values}
        self._on_cpu = devices == {torch.device("cpu")}
        self._largest = max(value.numel() for value in values) if self._on_cpu else math.inf
        self._unroll = (
            min(MOST_UNROLLED, UNROLLED_NODES // len(module.graph.nodes)) if self._largest <= TINY_TENSOR else 1
        )
        self._unrolled: Function | None = None
        self._function = self._compile(1, trace.inputs)
        if len(devices) == 1 and trace.inputs[0].is_cuda:
            self._function = CudaGraphed(self._function, written_inputs(module.graph))

    def __call__(self, given: Sequence[Any], times: int = 1) -> Sequence[Tensor]:
        """Take `times` steps, and return the outputs of the last. Ctrl-C waits for the step in progress."""
        inputs = self._bound.copy()
        for index, position in self._fresh:
            inputs[index] = given[position]
        if times >= LEAST_RUN and self._unroll > 1 and self._unrolled is None:
            self._unrolled = self._compile(self._unroll, inputs)
        launches = [(self._function, times)]
        if self._unrolled is not None and times > self._unroll:
            many, rest = divmod(times - 1, self._unroll)
            launches = [(self._unrolled, many), (self._function, rest + 1)]
        # The signal module's own wrappers cost as much as a tiny step.
        deferring = _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler
        deferring = deferring and threading.current_thread() is threading.main_thread()
        interrupts: list[int] = []
        grad_enabled = torch.is_grad_enabled()
        try:
            if deferring:
                _signal.signal(_signal.SIGINT, lambda number, _: interrupts.append(number))
            torch._C._set_grad_enabled(False)
            with torch._C._DisableAutocast():  # the graph holds its own casts
                for function, count in launches:
                    for _ in range(count):
                        outputs = function(*inputs)
                        if interrupts:
                            raise KeyboardInterrupt
        finally:
            torch._C._set_grad_enabled(grad_enabled)
            if deferring:
                _signal.signal(_signal.SIGINT, _signal.default_int_handler)
        if interrupts:
            raise KeyboardInterrupt
        return outputs

    def _compile(self, times: int, inputs: list[Tensor]) -> Function:
        options: dict[str, Any] = {"alignment_asserts": False}
        if self._on_cpu:
            options["fallback_random"] = True  # Inductor's own random numbers are slow on a CPU
        if self._largest <= SMALL_TENSOR:
            options["cpp.threads"] = 1
        if self._largest <= TINY_TENSOR:
            options["cpp.simdlen"] = 1
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                return torch._inductor.standalone_compile(
                    fx.GraphModule(self.module, repeated(self.module.graph, times)),
                    [tensor.detach() for tensor in inputs],
                    dynamic_shapes="from_example_inputs",
                    options={"config_patches": options},
                )
        except Exception as error:
            raise CompileError(
                "Inductor cannot compile the step. It needs a C++ compiler on a CPU, and Triton on a GPU; "
                f"opt.step works without them. The cause: {type(error).__name__}: {error}"
            ) from error
