"""Our competitive step and that of CGDs' BCGD, on the same game at the same solver tolerance."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import riemgame

Side = tuple[Callable[[], object], list[Tensor]]


def competitive_steps(width: int, batch: int = 128, lr: float = 0.1, tolerance: float = 1e-6) -> tuple[Side, Side]:
    """Our step and its weights, then CGDs' step and its weights, from equal starts.

    The game is a zero-sum GAN of two perceptrons with two hidden layers of `width`, in the default dtype.
    Its batch is fixed, which suits CGDs best: it starts each solve from the last solution.
    """
    from CGDs import BCGD

    def perceptron(inputs: int, outputs: int) -> nn.Module:
        layers = nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)
        return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        g, d = perceptron(8, 4), perceptron(4, 1)
        real, noise = torch.randn(batch, 4) + 1, torch.randn(batch, 8)
    their_g, their_d = deepcopy((g, d))

    def game(g: nn.Module, d: nn.Module) -> Tensor:
        return -softplus(-d(real)).mean() - softplus(d(g(noise))).mean()

    ours = riemgame.GameOptimizer(g.parameters(), d.parameters(), rule="competitive", lr=lr, tolerance=tolerance)
    # CGDs compares squared norms, and its statistics would cost it time.
    theirs = BCGD(their_d.parameters(), their_g.parameters(), lr, lr, tol=tolerance**2, collect_info=False)
    return (
        (lambda: ours.step(game, g, d), [*g.parameters(), *d.parameters()]),
        (lambda: theirs.step(game(their_g, their_d)), [*their_g.parameters(), *their_d.parameters()]),
    )
