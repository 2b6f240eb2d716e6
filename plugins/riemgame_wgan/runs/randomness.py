"""Random streams that are set by name, so that no part of a run can disturb another's."""

import contextlib
import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor


def generators(device: torch.device) -> list[torch.Generator]:
    """The global generators that work on `device` draws from."""
    if device.type == "cpu":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[device.index]]


def seed(device: torch.device, *name: int | str) -> None:
    """Start the stream of that name."""
    number = int.from_bytes(hashlib.sha256(repr(name).encode()).digest()[:7])
    for generator in generators(device):
        generator.manual_seed(number)


def get_state(device: torch.device) -> list[Tensor]:
    """Where the stream stands."""
    return [generator.get_state() for generator in generators(device)]


def set_state(device: torch.device, states: list[Tensor]) -> None:
    """Go back to what `get_state` gave."""
    for generator, state in zip(generators(device), states, strict=True):
        generator.set_state(state)


@contextlib.contextmanager
def aside(device: torch.device, *name: int | str) -> Iterator[None]:
    """Draw from the stream of that name, and then go on with the present one."""
    states = get_state(device)
    seed(device, *name)
    try:
        yield
    finally:
        set_state(device, states)
