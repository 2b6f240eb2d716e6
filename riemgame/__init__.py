"""A PyTorch optimizer for two-player games whose weights may lie on manifolds."""

from riemgame.analysis import Analysis, analyze
from riemgame.base import Base, Buffers, Options, Scalar, add_scaled_, nonzero
from riemgame.errors import CompileError, SecondDerivativeError
from riemgame.evaluation import Evaluation
from riemgame.experiment import Experiment, Measure, write_atomically
from riemgame.game import Game
from riemgame.geometry import Manifold, Metric, Retraction, readable, tracing
from riemgame.groups import orthogonal_groups
from riemgame.guard import SkippedStepWarning
from riemgame.hooks import Register, hookimpl
from riemgame.losses import Losses
from riemgame.optimizer import GameOptimizer
from riemgame.precision import widest_dtype
from riemgame.products import matmul
from riemgame.registry import PluginWarning, lookup, register_plugin, registered
from riemgame.rule import Rule, check_count, check_number
from riemgame.step_report import StepReport
from riemgame.tangent import Tangent

__all__ = [
    "Analysis",
    "Base",
    "Buffers",
    "CompileError",
    "Evaluation",
    "Experiment",
    "Game",
    "GameOptimizer",
    "Losses",
    "Manifold",
    "Measure",
    "Metric",
    "Options",
    "PluginWarning",
    "Register",
    "Retraction",
    "Rule",
    "Scalar",
    "SecondDerivativeError",
    "SkippedStepWarning",
    "StepReport",
    "Tangent",
    "add_scaled_",
    "analyze",
    "check_count",
    "check_number",
    "hookimpl",
    "lookup",
    "matmul",
    "nonzero",
    "orthogonal_groups",
    "readable",
    "register_plugin",
    "registered",
    "tracing",
    "widest_dtype",
    "write_atomically",
]
