"""Alternating updates, as most GAN loops make them."""

from dataclasses import dataclass
from typing import Any

from riemgame import Game, Rule


@dataclass
class Alternating(Rule):
    """`n_critic` updates of the max player and one of the min player, each on a new evaluation."""

    n_critic: int = 1
    first: str = "max"

    def __post_init__(self) -> None:
        if type(self.n_critic) is not int or self.n_critic < 1:
            raise ValueError(f"n_critic={self.n_critic!r} is not valid. Give a whole number of at least 1.")
        if self.first not in ("min", "max"):
            raise ValueError(f"first={self.first!r} is not a player. Use 'min' or 'max'.")

    def step(self, game: Game) -> None:
        critic = ["max"] * self.n_critic
        for player in [*critic, "min"] if self.first == "max" else ["min", *critic]:
            direction: dict[str, Any] = {player: game.evaluate((player,)).grad(player)}
            game.move(**direction)

    @property
    def separable(self) -> bool:
        return True
