"""Making real networks twice differentiable, and refusing by name what is not."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from riemgame.errors import SecondDerivativeError
from riemgame.losses import OPPONENT
from riemgame.players import Player

WAY_OUT = (
    'Replace it, or pass cross="finite-difference" to GameOptimizer, which needs first derivatives only.'
)
_ONCE = torch.autograd.function.once_differentiable(lambda ctx: None).__code__


def enter_twice_differentiable(stack: ExitStack, cuda: bool) -> None:
    """Until `stack` closes, keep off the kernels that have no second derivative."""
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    if cuda:
        stack.enter_context(_RecurrentWithoutCudnn())


class _RecurrentWithoutCudnn(TorchFunctionMode):
    """Turns cuDNN off for recurrent layers alone: convolutions need it for speed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            return func(*args, **(kwargs or {}))
        with torch.backends.cudnn.flags(enabled=False):
            return func(*args, **(kwargs or {}))


def nodes_of(loss: Tensor) -> Iterator[Any]:
    """Each node of the graph behind `loss`, once."""
    seen: set[Any] = {None}
    stack: list[Any] = [loss.grad_fn]
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            yield node
            stack += [following for following, _ in node.next_functions]


def watch_custom_functions(loss: Tensor) -> None:
    """Make each `autograd.Function` behind `loss` raise where autograd would silently drop its term."""
    for node in nodes_of(loss):
        if isinstance(node, BackwardCFunction):
            function = node._forward_cls  # type: ignore[attr-defined]
            node.register_hook(partial(_check_backward, function))  # type: ignore[attr-defined]


def _check_backward(
    function: Any, results: tuple[Tensor | None, ...], seeds: tuple[Tensor | None, ...]
) -> None:
    if not torch.is_grad_enabled():
        return
    backward, once = function.backward, False
    while backward is not None and not once:
        once = getattr(backward, "__code__", None) is _ONCE
        backward = getattr(backward, "__wrapped__", None)
    given = [result for result in results if result is not None]
    cut = any(s is not None and s.requires_grad for s in seeds) and not any(r.requires_grad for r in given)
    if once or (given and cut):
        cause = "is marked once_differentiable" if once else "computes its backward outside autograd"
        raise SecondDerivativeError(f"{function.__name__} {cause}, so it has no second derivative. {WAY_OUT}")


def check_coupled(losses: dict[str, Tensor], players: dict[str, Player]) -> None:
    """Raise if one of two losses has no graph to the opponent, which would make its cross term zero."""
    for name, loss in losses.items():
        opponent = {id(slot.param) for slot in players[OPPONENT[name]].trainable()}
        if opponent and not any(id(getattr(node, "variable", None)) in opponent for node in nodes_of(loss)):
            raise ValueError(
                f"The {name} player's loss has no graph to the {OPPONENT[name]} player, and this rule needs "
                "that derivative. The usual cause is fake.detach() or torch.no_grad() in the game: remove it."
            )
