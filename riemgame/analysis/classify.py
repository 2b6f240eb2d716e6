"""Which kind of point it is, said only where the errors of the eigenvalues allow."""

import numpy as np
from scipy.special import stdtrit

from riemgame.analysis.budget import Budget
from riemgame.analysis.curvatures import Curvatures
from riemgame.analysis.local import Local
from riemgame.analysis.model import Model
from riemgame.analysis.report import Kind
from riemgame.analysis.solvers import solve

CONFIDENCE = 0.9995
"""One-sided, for the sign of an eigenvalue that is a mean over samples."""


def kind_of(curvatures: Curvatures) -> Kind:
    """Definitions 2.1 and 2.2, at a critical point."""
    a, c, s = (curvatures.least.get(name) for name in "ACS")
    assert a and c
    if a.negative or (a.positive and s and s.negative):
        return "neither"
    if a.positive and c.positive:
        return "nash"
    return "stackelberg" if a.positive and s and s.positive else "degenerate"


def newton_step(model: Model, relative_error: float, budget: Budget) -> dict[str, np.ndarray] | None:
    """The way to the critical point of the linearised game, or None if the budget does not reach it."""
    gradient = np.concatenate(list(model.gradient.values()))
    if not gradient.any():
        return model.split(gradient)
    with budget.share(0.2):
        step = solve(model.jacobian(), -gradient, relative_error if model.dense else max(1e-5, relative_error))
        return None if step is None else model.split(step)
    return None


def widen_by_drift(here: Curvatures, there: Curvatures) -> None:
    """Add to each error twice what the eigenvalue changes by on the way past the critical point.

    Near x³ or a valley of equilibria, an eigenvalue is as small as the distance, and its sign means nothing.
    """
    for name, least in here.least.items():
        change = abs(there.least[name].value - least.value) if name in there.least else np.nan
        least.error += 2 * change if np.isfinite(change) else np.inf


def widen_by_sampling(curvatures: Curvatures, model: Model, local: Local) -> None:
    """Add to each error a t-interval, from how the samples differ along the eigenvector."""
    samples = local.by_sample()
    for least in curvatures.least.values():
        if len(samples) == 1 or not least.direction:
            least.error = np.inf
            continue
        direction = {player: model.lift(player, z) for player, z in least.direction.items()}
        forms = [_curvature_along(sample, direction) for sample in samples]
        least.error += stdtrit(len(forms) - 1, CONFIDENCE) * np.std(forms, ddof=1) / len(forms) ** 0.5


def gradient_error(local: Local) -> float:
    """The standard error of the mean gradient; NaN for one sample."""
    samples = local.by_sample()
    if len(samples) == 1:
        return np.nan
    means = {player: local.gradient(player) for player in local.spaces}
    squares = sum(local.norm(p, one.gradient(p) - mean) ** 2 for one in samples for p, mean in means.items())
    return (squares / len(samples) / (len(samples) - 1)) ** 0.5


def _curvature_along(local: Local, direction: dict[str, np.ndarray]) -> float:
    """The second derivative of f along the direction, but for its sign."""
    return sum(
        (1 if player == "min" else -1) * local.spaces[player].inner(u, local.product(player, mover, v))
        for player, u in direction.items()
        for mover, v in direction.items()
    )
