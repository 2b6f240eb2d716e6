"""Riemannian Hamiltonian descent (Han et al., 2023), with an optional consensus term."""

from dataclasses import dataclass

from riemgame import Game, Options, Rule, check_number
from riemgame_rules.checks import check_choice, refuse_boundary


@dataclass
class Hamiltonian(Rule):
    """Both players descend H = ½(‖δ‖² + ‖η‖²), plus `consensus` times their own loss.

    H is zero at every critical point, so with no consensus an unstable one attracts too. `sampling` is as
    for τ-SGA: "shared" saves an evaluation, and is biased unless the game is deterministic.
    """

    consensus: float = 0.0
    sampling: str = "independent"

    def __post_init__(self) -> None:
        check_number("consensus", self.consensus)
        check_choice("sampling", self.sampling, "independent", "shared")

    def step(self, game: Game) -> None:
        first = game.evaluate(order=2 if self.sampling == "shared" else 1)
        second = first if self.sampling == "shared" else game.evaluate(order=2)
        u, v = first.grad("min"), first.grad("max")
        hx, hy = second.pullback(u, v)  # grad H
        game.move(min=hx + self.consensus * u, max=hy + self.consensus * v)

    def check_group(self, group: Options) -> None:
        refuse_boundary("hamiltonian", group)
