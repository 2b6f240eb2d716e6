"""Lookahead, around any other rule."""

from dataclasses import dataclass, field

from riemgame import Game, Options, Rule, check_count, check_number, readable, widest_dtype
from riemgame_rules.gda import GDA


@dataclass
class Lookahead(Rule):
    """After every `period` steps of `inner`, both players keep the share `keep` of their way and undo the rest.

    The way back is the sum of the reversed steps, transported along. In Euclidean space that is
    slow ← slow + keep·(fast - slow). The options of `inner` are given beside these.
    """

    inner: Rule = field(default_factory=GDA)
    period: int = 5
    keep: float = 0.5

    def __post_init__(self) -> None:
        check_count("period", self.period)
        check_number("keep", self.keep, positive=True)
        if self.keep > 1:
            raise ValueError(f"keep={self.keep!r} is a share of the way. Give a number of at most 1.")
        if isinstance(self.inner, Lookahead):
            raise ValueError("inner='lookahead' would share this rule's options and state. Give another rule.")

    def step(self, game: Game) -> None:
        self.inner.step(game)
        count = game.state("lookahead.count", 0).add_(1)
        due = count >= self.period
        count *= ~due
        x, y = (way + game.recall("lookahead.way_back", 0 * way) for way in map(game.way_back, ("min", "max")))
        if not readable(due) or due:  # a graph or a GPU cannot branch, and shifts by zero
            share = due.to(widest_dtype(due)) * (1 - self.keep)
            game.shift(min=share * x, max=share * y)
            x, y = x * ~due, y * ~due
        game.remember("lookahead.way_back", x)
        game.remember("lookahead.way_back", y)

    @property
    def compilable(self) -> bool:
        return self.inner.compilable

    def check_group(self, group: Options) -> None:
        self.inner.check_group(group)
