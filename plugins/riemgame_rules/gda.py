"""Simultaneous τ-GDA."""

from dataclasses import dataclass

from riemgame import Game, Rule


@dataclass
class GDA(Rule):
    """x ← R(x, -γδ) and y ← R(y, τγη), with δ and η the Riemannian gradients of f at the same point."""

    def step(self, game: Game) -> None:
        e = game.evaluate()
        game.move(min=e.grad("min"), max=e.grad("max"))

    @property
    def separable(self) -> bool:
        return True
