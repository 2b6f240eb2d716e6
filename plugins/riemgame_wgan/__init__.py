"""A bundled plugin."""

from riemgame import Register, hookimpl


@hookimpl
def riemgame_register_rules(register: Register) -> None:
    pass
