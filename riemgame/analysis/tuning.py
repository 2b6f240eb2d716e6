"""Searching for the settings with the least ρ."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np

from riemgame.analysis.curvatures import Curvatures
from riemgame.analysis.dynamics import Dynamics
from riemgame.analysis.linear_step import Settings

MARGIN = 0.8
"""γ is at most this share of the largest stable one, so the curvature may be a quarter higher nearby."""
STRIDES = (4.0, 2.0, 2**0.5, 2**0.25)


class Search:
    """A pattern search over log τ and log θ, with the best γ for each. It may be cut short at any time."""

    def __init__(self, dynamics: Dynamics, curvatures: Curvatures, own: Settings) -> None:
        self._dynamics, self._own = dynamics, own
        self._scale = scale = curvatures.scale or 1.0
        a, c = (max(1e-6 * scale, curvatures.norm(name)) for name in "AC")
        least = curvatures.least["A"].value if curvatures.least["A"].positive else a
        b = max(0.0, curvatures.cross)
        # The fastest τ at a Nash point, the theorem's τ, and the τ at which the rotation is damped out.
        self._taus = [c / a, 2 * c / least, 4 * (c + b**2 / least) / least, own.tau, 1.0]
        self._theta_max = 1 / a  # as in Theorem 3.4: beyond it, the adjustment overshoots
        self._tried: set[Settings] = set()
        self.best: Settings | None = None
        self.excess = 0.0
        """ρ - 1 at `best`."""

    def run(self, tick: Callable[[], object] = lambda: None) -> None:
        thetas = [None] if self._own.theta is None else [self._theta_max, 1 / self._scale]
        for tau, theta in product(self._taus, thetas):
            self._try(tau, theta)
            tick()
        for stride in STRIDES:
            while (centre := self.best) is not None:
                factors = (1 / stride, 1.0, stride)
                for along, across in product(factors, factors):
                    self._try(centre.tau * along, centre.theta and centre.theta * across)
                    tick()
                if self.best is centre:
                    break

    def _try(self, tau: float, theta: float | None) -> None:
        settings = Settings(0.0, _rounded(tau), theta and _rounded(min(theta, self._theta_max)))
        if settings in self._tried or not 1e-12 < tau < 1e12:
            return
        self._tried.add(settings)
        dynamics = self._dynamics
        limit = dynamics.lr_max(settings, 1e-3)
        if math.isinf(limit):
            limit = 10 / (self._scale * min(1, tau))
        shares = np.linspace(MARGIN, 0.2, 13 if dynamics.affine else 5) if dynamics.dense else [0.7]
        for share in shares if limit else ():
            trial = replace(settings, lr=_rounded(share * limit))
            found = dynamics.spectrum(trial, 1e-3)
            if found.excess + found.error < 1.01 * self.excess - 1e-14:  # a plateau must not lead τ away
                self.best, self.excess = trial, found.excess


def _rounded(value: float) -> float:
    """Down to three digits, for a user to type."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return float(f"{math.floor(value / unit + 1e-9) * unit:.3g}")
