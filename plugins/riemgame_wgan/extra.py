"""Imports of optional packages, made late so that the plugin loads quickly and without them."""

import importlib
from types import ModuleType


def need(module: str, extra: str = "wgan") -> ModuleType:
    """Import `module`, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. It comes with riemgame's {extra!r} extra: in riemgame's source folder, "
            f'run pip install ".[{extra}]"',
            name=error.name,
        ) from error
