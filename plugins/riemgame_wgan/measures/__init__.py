"""What the paper measures. Each class is built from the experiment, and called with its game."""

from riemgame_wgan.measures.frechet import Fid, ImagenetDistance
from riemgame_wgan.measures.simple import Angle, CovarianceError, Distance, EarthMover, Value

__all__ = ["Angle", "CovarianceError", "Distance", "EarthMover", "Fid", "ImagenetDistance", "Value"]
