"""Example 2 of the paper: min over x, max over y on the sphere, of ⟨y, Ax − b⟩ − κ‖Ax‖²/2.

Its equilibrium x* = 0.99749355 is a Stackelberg one and no Nash one, so τ-GDA reaches it only with a large τ.
τ-SGA needs a much smaller one.
"""

from typing import Any

import torch
from torch import Tensor

import riemgame

A = torch.ones(3, 1, dtype=torch.float64)
b = torch.tensor([1, 1, 0.99], dtype=torch.float64)


def f(x: Tensor, y: Tensor) -> Tensor:
    return y @ (A @ x - b) - 0.05 * (A @ x).square().sum()


def solve(tau: float, **rule: Any) -> float:
    """x after 1,000 steps."""
    x = (torch.linalg.pinv(A) @ b).requires_grad_()
    y = (A @ x - b).detach().requires_grad_()  # the optimizer scales it to norm 1
    opt = riemgame.GameOptimizer([x], [{"params": [y], "manifold": "sphere"}], lr=0.001 / tau, tau=tau, **rule)
    for _ in range(1000):
        opt.step(f, x, y)
    return x.item()


print(f"τ-GDA, τ = 50: x = {solve(50):.11f}")
print(f"τ-SGA, τ = 10: x = {solve(10, rule='sga', theta=0.15, sampling='shared'):.11f}")
