"""The figures and tables of an image experiment, beside what the paper reports."""

import statistics
from pathlib import Path

from riemgame_wgan.figures import Panel, draw
from riemgame_wgan.measures.frechet import SPLITS
from riemgame_wgan.runs.logs import Rows
from riemgame_wgan.runs.plan import PRETRAIN
from riemgame_wgan.tables import latest, number, table, tail

Published = dict[tuple[str, int], tuple[float | None, float | None, float, float]]
"""By stage and step: f, the angle, and FID on the training and the validation images."""

TABLE_2: Published = {
    (PRETRAIN, 10_000): (None, None, 12, 18),
    ("gda tau=5", 200_000): (-0.09, -0.26, 21, 29),
    ("gda tau=10", 200_000): (0.09, 0.11, 34, 36),
    ("gda tau=30", 200_000): (0.036, 0.4, 13, 20),
    ("sga tau=5", 1_000_000): (0.02, 0.16, 12, 21),
    ("sga tau=5", 2_000_000): (0.018, 0.2, 9.3, 15),
    ("sga tau=5", 3_000_000): (0.016, 0.2, 8.2, 14),
}
TABLE_3: Published = {
    ("gda tau=5", 200_000): (-0.52, -0.31, 80, 92),
    ("gda tau=10", 200_000): (0.03, 0.05, 73, 86),
    ("gda tau=30", 200_000): (0.01, 0.15, 24.7, 38.7),
    ("sga tau=5", 1_000_000): (0.02, 0.30, 22.7, 36.1),
    ("sga tau=5", 2_000_000): (0.018, 0.35, 20.6, 34.1),
    ("sga tau=5", 3_000_000): (0.018, 0.32, 19.8, 33.3),
}


def present(folder: Path, pretrain: Rows, branches: dict[str, Rows], published: Published) -> str:
    """Draw f and the angle by step and each score by time, and return the tables."""
    scores = [name for name in ("fid", "imagenet_distance") if any(f"{name}_test" in row for row in pretrain)]
    draw(folder / "pretraining.png", [[Panel({PRETRAIN: pretrain}, column, PRETRAIN) for column in ("f", "angle")]])
    panels = [
        [Panel({name: rows}, column, name, level=0) for column in ("f", "angle")]
        for name, rows in (branches or {PRETRAIN: pretrain}).items()
    ]
    draw(folder / "training.png", panels, share=True)
    if branches and scores:
        draw(folder / "figure4.png", [[Panel(branches, f"{name}_test", x="seconds") for name in scores]])
    tables = [_beside_the_paper({PRETRAIN: pretrain} | branches, scores, published)]
    if trained := {name: rows for name, rows in branches.items() if len(tail(rows, "f", 0.5)) > 1}:
        tables.append(_oscillation(trained))
    return "\n\n".join(tables)


def _oscillation(branches: dict[str, Rows]) -> str:
    """f estimates a distance, so a critic that keeps up with the generator holds it steady and above 0."""
    lines = []
    for name, rows in branches.items():
        f = tail(rows, "f", 0.5)
        lines.append([name, number(statistics.pstdev(f), 2), f"{statistics.fmean(value < 0 for value in f):.0%}"])
    header = ["stage", "sd of f", "values of f < 0"]
    return f"How much f oscillates, over the second half of each branch:\n\n{table(header, lines)}"


def _beside_the_paper(stages: dict[str, Rows], scores: list[str], published: Published) -> str:
    ours = {(name, int(rows[-1]["step"])) for name, rows in stages.items() if rows}
    order = list(dict.fromkeys([*stages, *(name for name, _ in published)]))
    lines, other_lines = [], []
    for name, step in sorted(ours | published.keys(), key=lambda key: (order.index(key[0]), key[1])):
        rows = [row for row in stages.get(name, []) if row["step"] <= step]
        rows = rows if rows and rows[-1]["step"] == step else []
        means = [number(statistics.fmean(tail(rows, column, 0.1))) if rows else "" for column in ("f", "angle")]
        fid = _scores(rows, "fid") if "fid" in scores else []
        paper = map(number, published.get((name, step), (None,) * 4))
        lines.append([name, f"{step:,}", latest(rows, "seconds") or "not run", *means, *fid, *paper])
        if rows and "imagenet_distance" in scores:
            other_lines.append([name, f"{step:,}", *_scores(rows, "imagenet_distance")])
    header = [
        "stage",
        "step",
        "seconds",
        "f",
        "angle",
        *(f"FID {split}" for split in SPLITS if "fid" in scores),
    ]
    text = table([*header, "paper: f", "angle", "FID train", "FID validation"], lines)
    text += "\n\nOur f and angle are means over the last tenth of the steps."
    if other_lines:
        text += "\n\nimagenet_distance, which is not FID and can't be set against the paper's numbers:\n\n"
        text += table(["stage", "step", *SPLITS], other_lines)
    return text


def _scores(rows: Rows, name: str) -> list[str]:
    last = rows[-1] if rows else {}
    pairs = ((last.get(f"{name}_{split}"), last.get(f"{name}_{split}_sd")) for split in SPLITS)
    return [number(mean) + (f" ± {number(spread, 2)}" if spread is not None else "") for mean, spread in pairs]
