"""Choosing τ and the rate with `riemgame.analyze`, on the paper's Example 2.

python examples/choose_settings.py                              # print the reports
python examples/choose_settings.py docs/figures/analysis.png    # and draw one, with matplotlib
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import riemgame

a, b = torch.ones(3, dtype=torch.float64), torch.tensor([1, 1, 0.99], dtype=torch.float64)
x, y = torch.zeros(1, dtype=torch.float64, requires_grad=True), torch.ones_like(a, requires_grad=True)


def game() -> Tensor:
    return y @ (a * x - b) - 0.05 * (a * x).square().sum()


def optimizer(**settings: Any) -> riemgame.GameOptimizer:
    return riemgame.GameOptimizer([x], [{"params": [y], "manifold": "sphere"}], **settings)


@torch.no_grad()
def restart() -> None:
    """The paper's start: the least-squares x, and the best answer to it."""
    x.fill_(b.mean())
    y.copy_(torch.nn.functional.normalize(a * x - b, dim=0))


def train(settings: dict[str, Any], limit: int = 100) -> int:
    """Step from the start until the gradient is gone, and tell how many steps that took."""
    restart()
    opt = optimizer(**settings)
    for count in range(1, limit + 1):
        opt.step(game)
        if opt.last and max(opt.last.grad_norm.values()) < 1e-9:
            return count
    raise RuntimeError(f"{settings} did not converge in {limit} steps.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Choose τ and the rate on the paper's Example 2.")
    parser.add_argument("figure", nargs="?", type=Path, help="where to save the plot")
    figure = parser.parse_args().figure
    paper = {"lr": 0.001 / 50, "tau": 50}

    # The start is not a critical point, but it is near enough for its spectrum to be a guide.
    restart()
    suggestion = riemgame.analyze(optimizer(**paper), game).suggest()
    print(f"Suggested at the start: {suggestion}. They converge in {train(suggestion)} steps.\n")

    report = riemgame.analyze(optimizer(**paper), game)
    print("The paper's settings, at the point reached:", report, sep="\n")
    if figure:
        report.plot().savefig(figure, dpi=80)


if __name__ == "__main__":
    main()
