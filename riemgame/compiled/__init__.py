"""`opt.compile`: the whole step as one graph.

`step` is what users call, and picks a `variant` for the optimizer's settings. There `plan` finds out how the
rule calls the game, `guarded` has Dynamo capture and guard those calls, `trace` records the eager step's own
code, `rewrite` and `passes` tune the graph, and `program` compiles and launches it, on a GPU as a `cuda_graph`.
"""

from riemgame.compiled.step import CompiledStep

__all__ = ["CompiledStep"]
