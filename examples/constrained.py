"""A constrained problem, as a game against its Lagrange multipliers.

Find the die of greatest entropy whose mean is at least 4.5, and which shows a six at most 30% of the time
and a one at most 20%:

    min over p in the simplex, max over λ ≥ 0 of  Σ p log p + λ · violations(p)
"""

import torch
from torch import Tensor

import riemgame

faces = torch.arange(1.0, 7.0)
p = torch.full((6,), 1 / 6, requires_grad=True)
multipliers = torch.zeros(3, requires_grad=True)
opt = riemgame.GameOptimizer(
    [{"params": [p], "manifold": "simplex"}],
    [{"params": [multipliers], "manifold": "nonnegative"}],
    rule="extragradient",
    lr=0.2,
    tau=3.0,
)


def violations() -> Tensor:
    """Each is at most 0 where its constraint holds."""
    return torch.stack([4.5 - p @ faces, p[5] - 0.3, p[0] - 0.2])


def lagrangian() -> Tensor:
    return p @ p.log() + multipliers @ violations()


for _ in range(300):
    opt.step(lagrangian)

print("probabilities:", *(f"{share:.4f}" for share in p.tolist()))
for name, violation, multiplier in zip(
    ["mean ≥ 4.5", "p(6) ≤ 0.3", "p(1) ≤ 0.2"], violations().tolist(), multipliers.tolist(), strict=True
):
    print(f"{name}: violation {violation:+.4f}, multiplier {multiplier:.4f}")
