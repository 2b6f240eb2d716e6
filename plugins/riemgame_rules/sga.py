"""τ-SGA: symplectic gradient adjustment with two time scales."""

from dataclasses import dataclass

from torch import Tensor

from riemgame import Evaluation, Game, Options, Rule, Scalar, Tangent, check_number, widest_dtype
from riemgame_rules.checks import check_choice, refuse_boundary


@dataclass
class SGA(Rule):
    """x ← R(x, -γ(δ + θB[η])) and y ← R(y, τγ(η - (θ/τ²)Bᵀ[δ])), with B the cross-gradient of f.

    `asymptotic` drops the correction of y. With `sampling="independent"`, δ and η come from one evaluation
    and the products from a second, which is unbiased; "shared" takes both from one, which is exact for a
    deterministic game. With two losses, B is the cross-gradient of (L_min - τL_max)/(1 + τ).

    `align` chooses the sign of θ at each step (Balduzzi et al., 2018), so that the correction points away
    from an unstable critical point. `align_bias` favours the positive sign.
    """

    theta: float
    asymptotic: bool = False
    sampling: str = "independent"
    align: bool = False
    align_bias: float = 0.1

    def __post_init__(self) -> None:
        check_number("theta", self.theta)
        check_number("align_bias", self.align_bias)
        check_choice("sampling", self.sampling, "independent", "shared")
        check_choice("asymptotic", self.asymptotic, True, False)
        check_choice("align", self.align, True, False)
        if self.align and self.asymptotic:
            raise ValueError(
                "align=True needs the corrections of both players, and asymptotic=True drops one. Pick one."
            )

    def step(self, game: Game) -> None:
        theta: Scalar = self.theta
        tau = game.tau
        mix = tau / (1 + tau)
        corrected = ("min",) if self.asymptotic else ("min", "max")
        if self.sampling == "shared":
            first = second = game.evaluate(corrected, order=2)
        else:
            first = game.evaluate(("max",) if self.asymptotic else ("min", "max"))
            second = game.evaluate(corrected, order=2)
        v = first.grad("max")  # -η, since every direction has the descent sign
        if self.asymptotic:
            game.move(min=second.adjusted("min", -theta * v, mix=mix), max=v)
            return
        u = first.grad("min")  # δ
        bv, bu = second.cross("min", v, mix=mix), second.cross("max", u, mix=mix)
        if self.align:
            theta = theta * self._sign(second, tau, u, v, bv, bu)
        game.move(min=u - theta * bv, max=v - theta / tau**2 * bu)

    def check_group(self, group: Options) -> None:
        refuse_boundary("sga", group)

    def _sign(self, e: Evaluation, tau: Scalar, u: Tangent, v: Tangent, bv: Tangent, bu: Tangent) -> Tensor:
        """The sign of ⟨ξ, grad H⟩⟨Aᵀξ, grad H⟩/d + `align_bias`.

        ξ = (u, τv) is the τ-GDA field, A the antisymmetric part of its Jacobian, H = ½‖ξ‖², and d the
        number of weights.
        """
        hx, hy = e.pullback(u, tau**2 * v)
        growth = u.inner(hx) + tau * v.inner(hy)
        turn = -(1 + tau) / 2 * (tau * bv.inner(hx) + bu.inner(hy))
        size = sum(part.numel() for side in (u, v) for part in side.parts.values())
        test = growth.to(widest_dtype(growth)) * turn / size + self.align_bias
        return test.new_ones(()).where(test >= 0, -1)
