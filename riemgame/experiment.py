"""What a plugin implements to add an experiment or a measure to `riemgame run`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch


class Experiment(Protocol):
    """A dataclass whose fields are its settings, each with a default.

    A field is a flag of `riemgame run NAME` and a key of its TOML file, and `metadata={"help": ...}`
    documents it. Its type is `bool`, `int`, `float`, `str`, `Path`, a `list` of one of those or a `dict`,
    with or without `| None`. A `ValueError` or an `OSError` reaches the user as one line.
    """

    def run(self, folder: Path) -> None:
        """Run, or go on from what an earlier call left in `folder`, which already holds `settings.json`.

        Under `torchrun` every rank calls it, with the same folder and the process group set up.
        """

    def report(self, folder: Path) -> str:
        """Draw the figures of the run in `folder` again, and return its results as text."""


class Measure(Protocol):
    """Numbers that describe a run as it stands. Its factory gets the experiment, before any training."""

    def __call__(self, game: Any, opt: torch.optim.Optimizer) -> Mapping[str, float]:
        """Values by column name. It may draw random numbers, and must leave the weights alone."""
