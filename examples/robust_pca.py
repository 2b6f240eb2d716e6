"""Robust PCA, as a game on a sphere and the positive definite matrices.

One player picks a unit vector x with a large variance xᵀMx. The other picks the covariance M that makes it
small, and pays for its distance to the observed covariances, of which one is an outlier:

    min over x, max over M of  -xᵀMx - α · mean d²(M, Mᵢ)
"""

import torch
from torch import Tensor

import riemgame

SIZE, ALPHA = 6, 4.0
torch.manual_seed(0)

spreads = torch.ones(10, 1, SIZE)
spreads[..., 0] = 2  # the true principal axis
spreads[0, :, 1] = 10  # a faulty sensor in one data set
samples = spreads * torch.randn(10, 200, SIZE)
observed = samples.mT @ samples / 200
whiten = torch.linalg.inv(torch.linalg.cholesky(observed))

x = torch.ones(SIZE, requires_grad=True)
covariance = torch.eye(SIZE, requires_grad=True)
opt = riemgame.GameOptimizer(
    [{"params": [x], "manifold": "sphere"}],
    [{"params": [covariance], "manifold": "spd"}],
    rule="extragradient",
    lr=0.05,
    tau=1.0,
)


def game() -> Tensor:
    squared_distances = torch.linalg.eigvalsh(whiten @ covariance @ whiten.mT).log().square().sum(-1)
    return -x @ covariance @ x - ALPHA * squared_distances.mean()


def degrees_off(direction: Tensor) -> float:
    return direction[0].abs().clamp(max=1).acos().rad2deg().item()


for _ in range(200):
    opt.step(game)

assert opt.last is not None
plain = torch.linalg.eigh(observed.mean(0)).eigenvectors[:, -1]
print(f"gradient norms: x {opt.last.grad_norm['min']:.1e}, M {opt.last.grad_norm['max']:.1e}")
print(f"angle to the true axis: robust PCA {degrees_off(x):.1f}°, plain PCA {degrees_off(plain):.1f}°")
