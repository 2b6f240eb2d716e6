"""τ-SGA: symplectic gradient adjustment with two time scales."""

from dataclasses import dataclass

from riemgame import Game, Rule, check_number


@dataclass
class SGA(Rule):
    """x ← R(x, -γ(δ + θB[η])) and y ← R(y, τγ(η - (θ/τ²)Bᵀ[δ])), with B the cross-gradient of f.

    `asymptotic` drops the correction of y. With `sampling="independent"`, δ and η come from one evaluation
    and the products from a second, which is unbiased; "shared" takes both from one, which is exact for a
    deterministic game. With two losses, B is the cross-gradient of (L_min - τL_max)/(1 + τ).
    """

    theta: float
    asymptotic: bool = False
    sampling: str = "independent"

    def __post_init__(self) -> None:
        check_number("theta", self.theta)
        if self.sampling not in ("independent", "shared"):
            raise ValueError(f"sampling={self.sampling!r} is not valid. Use 'independent' or 'shared'.")

    def step(self, game: Game) -> None:
        theta, tau = self.theta, game.tau
        mix = tau / (1 + tau)
        if self.sampling == "shared":
            first = second = game.evaluate(order=2)
        else:
            first = game.evaluate(("max",) if self.asymptotic else ("min", "max"))
            second = game.evaluate(order=2)
        v = first.grad("max")  # -η, since every direction has the descent sign
        if self.asymptotic:
            game.move(min=second.adjusted("min", -theta * v, mix=mix), max=v)
            return
        u = first.grad("min")  # δ
        game.move(
            min=u - theta * second.cross("min", v, mix=mix),
            max=v - theta / tau**2 * second.cross("max", u, mix=mix),
        )
