"""Every rule's path on the bilinear game f = x₁y₁, with x and y on the unit circle.

python examples/compare_rules.py                           # print where each rule ends
python examples/compare_rules.py docs/figures/rules.png    # and draw the paths, with matplotlib
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import riemgame

LR, STEPS, START = 0.2, 150, 0.55
RULES: dict[str, dict[str, Any]] = {
    "gda": {},
    "alternating": {},
    "extragradient": {},
    "optimistic": {},
    "competitive": {},
    "lookahead": {},
    "sga": {"theta": 0.4},
    "hamiltonian": {},
}


def path_of(rule: str) -> Tensor:
    """The angles of x and y from the equilibrium, at each step."""
    x, y = (torch.tensor([math.sin(START), math.cos(START)], requires_grad=True) for _ in range(2))
    opt = riemgame.GameOptimizer(
        [{"params": [x], "manifold": "sphere"}],
        [{"params": [y], "manifold": "sphere"}],
        rule=rule,
        lr=LR,
        **RULES[rule],
    )
    path = [(START, START)]
    for _ in range(STEPS):
        opt.step(lambda: x[0] * y[0])
        path.append((math.atan2(*x.tolist()), math.atan2(*y.tolist())))
    return torch.tensor(path)


def draw(paths: dict[str, Tensor], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.7), layout="constrained")
    for axes, (rule, path) in zip(figure.subplots(2, 4).flat, paths.items(), strict=True):
        converges = path[-1].norm() < path[0].norm() / 2
        axes.plot(*path.T.numpy(), color="#1764ab" if converges else "#c8401e", linewidth=1)
        axes.plot(START, START, "ko", markersize=3.5)
        axes.plot(0, 0, "k+")
        reach = max(1.0, 1.1 * path.abs().max().item())
        axes.set(xlim=(-reach, reach), ylim=(-reach, reach), xticks=[-1, 0, 1], yticks=[-1, 0, 1], aspect=1)
        axes.set_title(rule, family="monospace", fontsize=11)
        axes.tick_params(labelsize=8, length=2)
    figure.supxlabel(
        f"f = x₁y₁ on two circles: the angle of y against that of x, for {STEPS} steps at lr={LR}. "
        "● start, + equilibrium.",
        fontsize=9,
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", nargs="?", type=Path, help="the image file to write")
    file = parser.parse_args().figure
    paths = {rule: path_of(rule) for rule in RULES}
    for rule, path in paths.items():
        print(f"{rule:14} ends {path[-1].norm():.1e} from the equilibrium")
    if file:
        draw(paths, file)
