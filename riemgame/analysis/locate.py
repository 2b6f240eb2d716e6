"""The first half of an analysis: where the point is, and of which kind."""

from dataclasses import dataclass

import numpy as np

from riemgame.analysis import classify
from riemgame.analysis.budget import Budget
from riemgame.analysis.curvatures import Curvatures, Spectra
from riemgame.analysis.local import Local
from riemgame.analysis.model import Model, dense, matrix_free
from riemgame.analysis.point import Point
from riemgame.analysis.report import Kind
from riemgame.analysis.survey import Survey
from riemgame.players import Parts

OVERSHOOT = 4
"""How many Newton steps away the eigenvalues are taken again. One step only halves the way to x³'s zero."""


@dataclass
class Location:
    model: Model
    curvatures: Curvatures
    gradient_norm: float
    gradient_error: float
    boundary: list[str]  # the tensors that touch a bound
    distance: float | None = None
    kind: Kind = "not_critical"
    beyond: Parts | None = None  # weights on the far side of the critical point


def locate(point: Point, survey: Survey, budget: Budget, exact: bool, tolerance: float) -> tuple[Location, list[str]]:
    """The location, and the notes on it."""

    def measure(local: Local, share: float) -> tuple[Model, Curvatures]:
        model = (dense if exact else matrix_free)(local, point.zero_sum)
        return model, Spectra(model, survey, budget).curvatures(share)

    def look(local: Local) -> Location:
        model, curvatures = measure(local, 0.4)
        boundary = [label for space in local.spaces.values() for label in space.on_boundary()]
        here = Location(model, curvatures, _norm(model, model.gradient), classify.gradient_error(local), boundary)
        length = max(1.0, float(np.hypot(*(np.linalg.norm(space.weights()) for space in local.spaces.values()))))
        scale, error = curvatures.scale, survey.error(curvatures.scale)
        if boundary or here.gradient_norm > (tolerance * scale + error) * length:
            return here
        step = classify.newton_step(model, error / (scale or 1), budget)
        here.distance = None if step is None else _norm(model, step)
        if step is not None and _norm(model, step) > tolerance * length and here.gradient_norm > error * length:
            return here
        here.kind = "degenerate"
        if survey.stochastic:
            classify.widen_by_sampling(curvatures, model, local)
        if step is not None and here.distance:
            here.beyond = {}
            for player, space in local.spaces.items():
                here.beyond |= space.retracted(OVERSHOOT * model.lift(player, step[player]))
        return here

    here = point.visit(survey.samples, look)
    if here.boundary:
        here.kind = "degenerate"
        return here, [
            f"{here.boundary[0]} touches a bound of its set, where the definitions and rates do not apply. "
            "Hold the entries at the bound fixed in the game, and analyze the rest."
        ]
    if here.kind == "not_critical":
        return here, _far_notes(here)
    if here.distance is None:
        return here, [
            "Newton's method did not find the critical point: the budget is too low, or the Hessian singular."
        ]
    if here.beyond and classify.kind_of(here.curvatures) != "degenerate":
        _, there = point.visit(survey.samples, lambda local: measure(local, 0.45), at=here.beyond)
        classify.widen_by_drift(here.curvatures, there)
    here.beyond = None
    if not survey.doubts:
        here.kind = classify.kind_of(here.curvatures)
    return here, _undecided_notes(here) if here.kind == "degenerate" and not survey.doubts else []


def _norm(model: Model, vector: dict[str, np.ndarray]) -> float:
    return float(np.hypot(*(model.norm(player, z) for player, z in vector.items())))


def _far_notes(here: Location) -> list[str]:
    if here.gradient_norm < 3 * here.gradient_error:
        return [
            f"The gradient is within its sampling error of {here.gradient_error:.2g}, so the point may be critical "
            "on average. To class it all the same, raise samples= and tolerance=."
        ]
    return [f"The critical point is about {here.distance:.2g} away."] if here.distance else []


def _undecided_notes(here: Location) -> list[str]:
    least = here.curvatures.least
    if least["A"].positive and not here.model.zero_sum and least["C"].negative:
        return ["It is not a Nash equilibrium. With two losses, the Stackelberg test needs third derivatives."]
    name = "A" if not least["A"].positive else "S" if "S" in least else "C"
    value, error, slack = least[name].value, least[name].error, least[name].slack
    if not np.isfinite(value + error) or (value > error and slack):
        return [f"The least eigenvalue of {name} is not known well enough to tell its sign."]
    return [
        f"The least eigenvalue of {name}, {value:.2g}, is within its error of {error:.2g}. A singular Hessian is "
        "usual where a model has more weights than it needs; in float32, float64 may resolve it."
    ]
