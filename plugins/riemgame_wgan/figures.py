"""Plots of measures, and grids of samples."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from riemgame import write_atomically
from riemgame_wgan.data import to_pixels
from riemgame_wgan.extra import need
from riemgame_wgan.runs.logs import Rows

STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}


@dataclass
class Panel:
    """One column of `measures.csv` against another, for some stages. `level` draws a horizontal line."""

    curves: dict[str, Rows]
    y: str
    title: str = ""
    x: str = "step"
    level: float | None = None
    log: bool = False


def draw(path: Path, panels: list[list[Panel]], share: bool = False) -> None:
    """Save rows of panels, where a stage has one colour throughout. `share` gives each column one scale."""
    names = dict.fromkeys(name for row in panels for panel in row for name in panel.curves)
    colours = {name: f"C{index}" for index, name in enumerate(names)}
    width, height = (3.0, 1.9) if share else (4.2, 3.0)
    with need("matplotlib").rc_context(STYLE):
        size = (width * len(panels[0]), height * len(panels))
        figure = need("matplotlib.figure").Figure(size, layout="constrained")
        grid = figure.subplots(len(panels), len(panels[0]), squeeze=False, sharey="col" if share else False)
        for axes, panel in zip(grid.flat, (panel for row in panels for panel in row), strict=True):
            _plot(axes, panel, colours)
        content = io.BytesIO()
        figure.savefig(content, format="png", dpi=100)
    write_atomically(path, content.getvalue())


def draw_grid(path: Path, images: Tensor) -> None:
    """Save images of shape (count, 1, height, width), eight to a row."""
    rows = torch.nn.functional.pad(images[:, 0], (1, 1, 1, 1)).unflatten(0, (-1, 8))
    pixels = to_pixels(rows.transpose(1, 2).flatten(2).flatten(0, 1)).cpu().numpy()
    content = io.BytesIO()
    need("PIL.Image").fromarray(pixels).save(content, format="png")
    write_atomically(path, content.getvalue())


def _plot(axes: Any, panel: Panel, colours: dict[str, str]) -> None:
    lines = []
    for name, rows in panel.curves.items():
        x, y = ([row[column] for row in rows if panel.y in row] for column in (panel.x, panel.y))
        style = "--" if name.endswith("asymptotic") else "-"
        lines += axes.plot(x, y, style, color=colours[name], linewidth=0.9, marker="." if len(x) < 30 else "")
    if (level := 0 if panel.y == "angle" else panel.level) is not None:
        axes.axhline(level, color="black", linewidth=0.6, linestyle=":")
    label = panel.y.replace("_", " ").replace("emd", "EMD").replace("fid ", "FID ")
    axes.set(xlabel=panel.x, ylabel=_label(label), yscale="log" if panel.log else "linear")
    axes.set_title(_label(panel.title), loc="left")
    if panel.x == "step":
        axes.xaxis.set_major_formatter(need("matplotlib.ticker").EngFormatter(sep=""))
    if list(panel.curves) != [panel.title]:
        axes.legend(lines, [_label(name) for name in panel.curves], fontsize=8)


def _label(text: str) -> str:
    """A stage's or a column's name as it is shown. Matplotlib would read a formula between dollar signs."""
    return text.replace(" tau=", ", τ = ").replace("$", r"\$")
