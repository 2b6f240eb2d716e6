"""Optimistic gradient descent ascent."""

from dataclasses import dataclass

from riemgame import Game, Rule


@dataclass
class Optimistic(Rule):
    """τ-GDA along 2g - g⁻, with g⁻ the last step's gradient, transported. At the first step g⁻ is g."""

    def step(self, game: Game) -> None:
        e = game.evaluate()
        u, v = e.grad("min"), e.grad("max")
        game.move(min=2 * u - game.recall("gradient", u), max=2 * v - game.recall("gradient", v))
        game.remember("gradient", u)
        game.remember("gradient", v)
