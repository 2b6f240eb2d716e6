"""A riemgame plugin to copy: one rule, one retraction and one measure."""

from riemgame import Register, hookimpl
from riemgame_template.measure import WeightNorms
from riemgame_template.retraction import Capped
from riemgame_template.rule import LongExtragradient


@hookimpl
def riemgame_register_rules(register: Register) -> None:
    register("long_extragradient", LongExtragradient)


@hookimpl
def riemgame_register_retractions(register: Register) -> None:
    register("capped", Capped, manifold="sphere")


@hookimpl
def riemgame_register_measures(register: Register) -> None:
    register("weight_norms", WeightNorms)
