"""The paper's networks. They take and return the usual shapes, but keep the batch last in memory."""

from riemgame_wgan.models.critic import ScatteringCritic
from riemgame_wgan.models.generator import Generator
from riemgame_wgan.models.scattering import Scattering

__all__ = ["Generator", "Scattering", "ScatteringCritic"]
