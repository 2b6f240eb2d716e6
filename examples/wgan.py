"""A Wasserstein GAN whose critic is 1-Lipschitz because its weights are orthonormal: no clipping, no penalty."""

import torch
from torch import Tensor, nn

import riemgame

torch.manual_seed(0)
data = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(4096, 2)

G = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
D = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1, bias=False))

opt = riemgame.GameOptimizer(
    G.parameters(),
    riemgame.orthogonal_groups(D),
    rule="sga",
    asymptotic=True,
    theta=2.0,
    lr=0.02,
    tau=5,
)


def game(real: Tensor) -> Tensor:
    """G descends this estimate of the distance, and D ascends it."""
    return D(real).mean() - D(G(torch.randn(len(real), 4))).mean()


step = opt.compile(game)  # step(real) is opt.step(game, real), fused into one graph
for epoch in range(30):
    for real in data.split(128):
        f = step(real)
    if epoch % 10 == 9:
        print(f"epoch {epoch + 1}: f = {f:+.3f}")

samples = G(torch.randn(4096, 4)).detach()
print(f"mean of the data {data.mean(0)}, of the samples {samples.mean(0)}")
