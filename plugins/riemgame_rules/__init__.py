"""The bundled update rules and bases, one to a file."""

from riemgame import Register, hookimpl
from riemgame_rules.adam import Adam, AdamW
from riemgame_rules.alternating import Alternating
from riemgame_rules.gda import GDA
from riemgame_rules.rmsprop import RMSprop
from riemgame_rules.sga import SGA
from riemgame_rules.sgd import SGD


@hookimpl
def riemgame_register_rules(register: Register) -> None:
    register("gda", GDA)
    register("sga", SGA)
    register("alternating", Alternating)


@hookimpl
def riemgame_register_bases(register: Register) -> None:
    register("sgd", SGD)
    register("adam", Adam)
    register("adamw", AdamW)
    register("rmsprop", RMSprop)
