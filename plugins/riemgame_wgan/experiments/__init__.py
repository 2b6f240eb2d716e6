"""What `riemgame run` runs."""

from riemgame_wgan.experiments.example2 import Example2Experiment
from riemgame_wgan.experiments.experiment import PaperExperiment
from riemgame_wgan.experiments.gaussian import GaussianExperiment
from riemgame_wgan.experiments.images import FashionExperiment, MnistExperiment

__all__ = [
    "Example2Experiment",
    "FashionExperiment",
    "GaussianExperiment",
    "MnistExperiment",
    "PaperExperiment",
]
