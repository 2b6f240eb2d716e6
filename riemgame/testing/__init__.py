"""Checks that a plugin's author runs on a plugin. Each raises `AssertionError`, and says what is wrong."""

from riemgame.testing.geometry import check_manifold, check_metric, check_retraction

__all__ = ["check_manifold", "check_metric", "check_retraction"]
