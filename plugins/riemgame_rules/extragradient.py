"""The extragradient method."""

from dataclasses import dataclass

from riemgame import Game, Rule


@dataclass
class Extragradient(Rule):
    """A trial τ-GDA step, then a step from the start along the gradients found there, transported back.

    The base is updated by both, so `base="adam"` is ExtraAdam.
    """

    def step(self, game: Game) -> None:
        here = game.evaluate()
        game.move(min=here.grad("min"), max=here.grad("max"), trial=True)
        ahead = game.evaluate()
        game.move(min=ahead.grad("min"), max=ahead.grad("max"))
