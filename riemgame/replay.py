"""Running a game again on the same random numbers and module buffers."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from riemgame.geometry import tracing

aten = torch.ops.aten
_FILLS = (aten.bernoulli_, aten.normal_, aten.uniform_, aten.exponential_, aten.random_)
_FACTORIES = (
    aten.rand,
    aten.randn,
    aten.randint,
    aten.randperm,
    aten.rand_like,
    aten.randn_like,
    aten.randint_like,
)


class Tape(TorchDispatchMode):
    """Records what the first run under `playing()` draws and overwrites, and rewinds it for later runs.

    Eagerly, generators are rewound. A trace has no generator state, so there the draws themselves are kept.
    """

    def __init__(self) -> None:
        super().__init__()
        self._rewinds: list[Callable[[], object]] = []
        self._fresh: set[int] = set()  # storages made by the run itself
        self._draws: list[Any] = []
        self._replayed: Iterator[Any] | None = None
        self._recorded = False

    @contextmanager
    def playing(self) -> Iterator[None]:
        if self._recorded:
            with torch.no_grad():
                for rewind in reversed(self._rewinds):
                    rewind()
            self._replayed = iter(self._draws)
        elif not tracing():
            self._rewinds += [
                partial(random.setstate, random.getstate()),
                partial(np.random.set_state, np.random.get_state()),
                partial(torch.set_rng_state, torch.get_rng_state()),
            ]
            if torch.cuda.is_initialized():
                self._rewinds.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        with torch.compiler.set_stance("force_eager"), self:
            yield
        self._recorded = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._recorded:
            self._note_writes(op, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags and tracing():
            result = self._draw(op, args, kwargs)
        else:
            result = op(*args, **kwargs)
        if not self._recorded and not any(output.alias_info for output in op._schema.returns):
            self._fresh.update(_storage(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        return result

    def _note_writes(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        for argument in op._schema.arguments:
            value = given.get(argument.name)
            # Batch norm's schema does not say that it writes to its running statistics.
            written = (argument.alias_info and argument.alias_info.is_write) or "running_" in argument.name
            if isinstance(value, torch.Generator):
                self._rewinds.append(partial(value.set_state, value.get_state()))
            elif written and isinstance(value, Tensor) and _storage(value) not in self._fresh:
                self._rewinds.append(partial(value.copy_, value.detach().clone()))

    def _draw(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        packet = op.overloadpacket
        if packet not in (*_FILLS, *_FACTORIES, aten.native_dropout):
            if "attention" in packet.__name__ and not kwargs.get(
                "dropout_p", any(a for a in args[3:5] if type(a) is float)
            ):
                return op(*args, **kwargs)
            raise RuntimeError(f"A compiled step cannot replay the random operation {op}. Use opt.step.")
        if self._replayed is None:
            result = op(*args, **kwargs)
            self._draws.append((result[1] if packet is aten.native_dropout else result).detach().clone())
            return result
        drawn = next(self._replayed).clone()
        if packet is aten.native_dropout:
            return args[0] * drawn / (1 - args[1]), drawn
        return args[0].copy_(drawn) if packet in _FILLS else drawn


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)
