"""Evaluating a game again and again on the same samples, and leaving no trace.

This is the only part of the analysis that reaches into the optimizer and its `Step`.
"""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from riemgame.analysis.budget import Budget
from riemgame.analysis.local import Local
from riemgame.game import Game
from riemgame.losses import Outcome
from riemgame.optimizer import GameOptimizer
from riemgame.players import Parts
from riemgame.projection import tolerance
from riemgame.ranks import Ranks
from riemgame.replay import Tape
from riemgame.second_order import nodes_of
from riemgame.sources import Args, Called
from riemgame.step import Step

T = TypeVar("T")


class Alone(Ranks):
    """No averaging over ranks, so that one rank may analyse while the others do not."""

    def size(self) -> int:
        return 1


def isolated(opt: GameOptimizer) -> GameOptimizer:
    """An optimizer of the analysis's own, cut off from `torch.distributed`."""
    opt._ranks = Alone()
    return opt


class Point:
    """The optimizer's present weights, and a source of samples that gives the same ones at each `visit`."""

    def __init__(
        self, opt: GameOptimizer, game: Callable[..., Any], args: Args, batches: Iterator[Any] | None, budget: Budget
    ) -> None:
        _check_weights(opt)
        self._opt, self._budget = opt, budget
        self._called = Called(game, args, batches)
        self._drawn: list[Args] = []
        self._upcoming: Iterator[Args] = iter(())
        self._tapes: list[Tape] = []
        self._assigned = ExitStack()  # puts back the buffers that were assigned, and not written in place
        self._recorded = 0  # how many samples the tapes have seen
        self.cross = opt.cross
        self.zero_sum, self.weight_norm, self.random = True, False, batches is not None

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """On leaving, put back `.grad`, buffers and generators."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(nn.modules.module.register_module_buffer_registration_hook(self._keep_buffer))
            for param in self._opt._params:
                stack.callback(setattr, param, "grad", param.grad)
                param.grad = None
            stack.callback(self._rewind)
            yield

    def visit(
        self, samples: int, look: Callable[[Local], T], *, cross: str | None = None, at: Parts | None = None
    ) -> T:
        """`look` at the derivatives over the first `samples` samples, here or with the weights `at`."""
        results: list[T] = []

        def evaluate(step: Step) -> Local:
            game = Game(step)
            return Local([game.evaluate(order=2) for _ in range(samples)], self._budget)

        def body(step: Step) -> None:
            local = evaluate(step) if samples <= self._recorded else self._record(lambda: evaluate(step))
            self._recorded = max(self._recorded, samples)
            results.append(look(local))

        self._rewind()
        self._draw_up_to(samples)
        self._upcoming = iter(self._drawn)
        step = Step(self._opt, replace(self._opt._settings(), cross=cross or self.cross), self)
        step.ranks, step.world = Alone(), 1
        with _moved(at or {}):
            step.run(body)
        return results[0]

    def draw(self) -> Args:
        return next(self._upcoming)

    def call(self, sample: Args, players: tuple[str, ...]) -> Outcome:
        before = _generators()
        outcome = Called(self._called.game, (), None, self._opt._params).call(sample, players)
        if outcome is None:
            raise ValueError("The game called backward(). To be analysed, it must only return f or Losses.")
        self.random |= _generators() != before
        self.zero_sum = "f" in outcome.losses
        nodes = (node for loss in outcome.losses.values() for node in nodes_of(loss))
        self.weight_norm |= any("WeightNorm" in node.name() for node in nodes)
        return outcome

    def _draw_up_to(self, samples: int) -> None:
        """A loader may use the global generators, which are put back, but its own position is not."""
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        try:
            while len(self._drawn) < samples:
                self._drawn.append(self._called.draw())
        except StopIteration:
            raise ValueError(
                f"batches= ran out after {len(self._drawn)} of {samples} items. Give more, or a lower samples=."
            ) from None
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])

    def _record(self, run: Callable[[], T]) -> T:
        self._tapes.append(Tape())
        with self._tapes[-1].playing():
            try:
                return run()
            except BaseException as error:  # a tape that is left by an exception would not rewind
                failure = error
        raise failure

    def _keep_buffer(self, module: nn.Module, name: str, value: Tensor | None) -> None:
        if name in module._buffers:
            self._assigned.callback(module._buffers.__setitem__, name, module._buffers[name])

    def _rewind(self) -> None:
        self._assigned.close()
        for tape in reversed(self._tapes):
            with tape.playing():
                pass


@contextmanager
def _moved(weights: Parts) -> Iterator[None]:
    originals = {slot: slot.param.detach().clone() for slot in weights}
    try:
        for slot, weight in weights.items():
            slot.param.detach().copy_(weight.detach())
        yield
    finally:
        for slot, weight in originals.items():
            slot.param.detach().copy_(weight)


def _generators() -> bytes:
    devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    states = [state.numpy() for state in (torch.get_rng_state(), *devices)]
    return pickle.dumps((random.getstate(), np.random.get_state(), states))


def _check_weights(opt: GameOptimizer) -> None:
    for name, player in opt._players.items():
        if not player.trainable():
            raise ValueError(f"Every tensor of the {name} player is frozen. Call requires_grad_() on one.")
        for block in player.curved:
            for slot in block.slots:
                weight = slot.param.detach()
                x = block.stack([weight.to(torch.promote_types(weight.dtype, torch.float64))])
                if slot.param.requires_grad and not block.manifold.deviation(x) <= tolerance(weight.dtype):
                    raise ValueError(
                        f"{slot.label} is not on the manifold {block.manifold!r}, as after it was set or loaded. "
                        "Call opt.project() first."
                    )
