"""The Gaussian WGAN of the paper's section 4.2: its Figure 2."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from riemgame_wgan.experiments.experiment import PaperExperiment
from riemgame_wgan.figures import Panel, draw
from riemgame_wgan.games import GaussianGame
from riemgame_wgan.runs.logs import Rows
from riemgame_wgan.runs.plan import PRETRAIN, Plan, Stage
from riemgame_wgan.tables import latest, number, table, tail

PAPER = {
    "gda tau=100": "angle > 0, EMD near 1, covariance error near 0.3",
    "gda tau=10": "angle > 0, EMD near 1",
    "gda tau=1": "f oscillates, the angle changes sign, EMD grows",
}


@dataclass
class GaussianExperiment(PaperExperiment):
    """A linear generator learns a Gaussian against an orthogonal critic, at three values of τ (Figure 2)."""

    def build(self, batch_size: int) -> GaussianGame:
        return GaussianGame(batch_size)

    def default_plan(self) -> Plan:
        # From our random start, the paper's 50,000 steps leave a covariance error over 0.5.
        pretrain = Stage("gda", 100, 0.02 / 100, steps=200_000)
        branches = tuple(Stage("gda", tau, 0.02 / tau, steps=50_000) for tau in (1, 10, 100))
        score_every = 1000 if self.paper else 5000
        return Plan(pretrain, branches, batch_size=1000, measure_every=200, score_every=score_every, chunk=200)

    def options_for(self, rule: str) -> dict[str, Any]:
        return {"theta": 0.075} if rule == "sga" else {}

    def own_measures(self) -> list[str]:
        return ["f", "angle", "covariance_error", "emd"]

    def present(self, folder: Path, pretrain: Rows, branches: dict[str, Rows]) -> str:
        runs = dict(reversed(branches.items())) or {PRETRAIN: pretrain}
        columns = ["f", "angle", "emd", "covariance_error"]
        panels = [
            [Panel({name: rows}, column, name, log=column == "covariance_error") for column in columns]
            for name, rows in runs.items()
        ]
        draw(folder / "figure2.png", panels, share=True)
        header = ["stage", "step", "sd of f", "angle", "angles < 0", "covariance error", "EMD", "the paper"]
        lines = [[name, latest(rows, "step"), *_summary(rows), PAPER.get(name, "")] for name, rows in runs.items()]
        return f"{table(header, lines)}\n\nEach is taken over the second half of its stage."


def _summary(rows: Rows) -> list[str]:
    f, angle, error, emd = (tail(rows, column, 0.5) for column in ("f", "angle", "covariance_error", "emd"))
    means = [statistics.fmean(values) if values else None for values in (angle, [a < 0 for a in angle], error, emd)]
    return [number(value) for value in (statistics.pstdev(f) if f else None, *means)]
