"""An update rule."""

from dataclasses import dataclass

from riemgame import Game, Rule, check_number


@dataclass
class LongExtragradient(Rule):
    """Extragradient whose trial step is `reach` times as long as the real one, which damps rotation more."""

    reach: float = 2.0  # each field is an option of GameOptimizer

    def __post_init__(self) -> None:
        check_number("reach", self.reach)

    def step(self, game: Game) -> None:
        here = game.evaluate()
        game.move(min=self.reach * here.grad("min"), max=self.reach * here.grad("max"), trial=True)
        ahead = game.evaluate()
        game.move(min=ahead.grad("min"), max=ahead.grad("max"))
