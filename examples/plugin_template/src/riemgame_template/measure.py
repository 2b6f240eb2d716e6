"""A measure, which adds columns to the log of `riemgame run`."""

import math
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer


@dataclass
class WeightNorms:
    """The Euclidean norm of each player's weights."""

    experiment: Any  # the run's settings, which this measure has no use for

    def __call__(self, game: Any, opt: Optimizer) -> dict[str, float]:
        norms: dict[str, list[float]] = {"min": [], "max": []}
        for group in opt.param_groups:
            norms[group["player"]] += [weight.norm().item() for weight in group["params"]]
        return {f"{player}_norm": math.hypot(*own) for player, own in norms.items()}
