"""A PyTorch optimizer for two-player games whose weights may lie on manifolds."""

from riemgame.geometry import Manifold, Metric, Retraction, readable, tracing
from riemgame.hooks import Register, hookimpl
from riemgame.registry import PluginWarning, lookup, register_plugin, registered

__all__ = [
    "Manifold",
    "Metric",
    "PluginWarning",
    "Register",
    "Retraction",
    "hookimpl",
    "lookup",
    "readable",
    "register_plugin",
    "registered",
    "tracing",
]
