"""WGAN-GP: each player has its own loss, and the penalty is computed only on the critic's turns."""

import itertools

import torch
from torch import Tensor, nn

import riemgame

torch.manual_seed(0)
data = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(4096, 2)

G = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
D = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))

opt = riemgame.GameOptimizer(
    G.parameters(), D.parameters(), rule="alternating", n_critic=5, base="adam", betas=(0.0, 0.9), lr=0.003, tau=3
)


def penalty(real: Tensor, fake: Tensor) -> Tensor:
    between = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
    (slope,) = torch.autograd.grad(D(between).sum(), between, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def game(real: Tensor) -> riemgame.Losses:
    fake = G(torch.randn(len(real), 4))  # no detach(): G is frozen during the critic's turns
    return riemgame.Losses(
        min=lambda: -D(fake).mean(),
        max=lambda: D(fake).mean() - D(real).mean() + 0.1 * penalty(real, fake),
    )


batches = itertools.cycle(data.split(128))
for step in range(1, 151):
    losses = opt.step(game, batches=batches)  # takes six batches
    if step % 50 == 0:
        print(f"step {step}: the critic's loss is {losses.max:+.3f}")

samples = G(torch.randn(4096, 4)).detach()
print(f"mean of the data {data.mean(0)}, of the samples {samples.mean(0)}")
