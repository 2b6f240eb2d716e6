"""Alternating updates, as most GAN loops make them."""

from dataclasses import dataclass

from riemgame import Game, Rule, check_count
from riemgame_rules.checks import check_choice


@dataclass
class Alternating(Rule):
    """`n_critic` updates of the max player and one of the min player, each on a new evaluation."""

    n_critic: int = 1
    first: str = "max"

    def __post_init__(self) -> None:
        check_count("n_critic", self.n_critic)
        check_choice("first", self.first, "min", "max")

    def step(self, game: Game) -> None:
        critic = ["max"] * self.n_critic
        for player in [*critic, "min"] if self.first == "max" else ["min", *critic]:
            g = game.evaluate((player,)).grad(player)
            if player == "min":
                game.move(min=g)
            else:
                game.move(max=g)

    @property
    def separable(self) -> bool:
        return True
