"""The guard: a step that raises, or whose result is not finite, leaves no trace."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from riemgame.geometry import readable, tracing


class SkippedStepWarning(RuntimeWarning):
    """A step gave values that are not finite, and was undone."""


def copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


class Journal:
    """The earlier value of every tensor that a step writes to."""

    __slots__ = ("_created", "_saved", "watched")

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}
        self._created: list[tuple[dict[Any, Any], Any]] = []
        self.watched: list[Tensor] = []  # what else must be finite

    def save(self, tensors: Iterable[Tensor]) -> None:
        """Call before writing to `tensors`."""
        saved = self._saved
        for tensor in tensors:
            if id(tensor) not in saved:
                saved[id(tensor)] = (tensor, tensor.clone())

    def keep(self, tensor: Tensor, value: Tensor) -> None:
        """Like `save`, for a caller that already holds a copy."""
        self._saved.setdefault(id(tensor), (tensor, value))

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._saved

    def original(self, tensor: Tensor) -> Tensor | None:
        """Its value at the start of the step, if it has been written to."""
        return self._saved[id(tensor)][1] if id(tensor) in self._saved else None

    def create(self, owner: dict[Any, Any], key: Any, make: Callable[[], Any]) -> None:
        """Set `owner[key] = make()` until the step is undone. A trace gets real tensors, which outlive it."""
        self._created.append((owner, key))
        with _disable_current_modes():
            owner[key] = make()

    def undo(self) -> None:
        for tensor, value in self._saved.values():
            tensor.detach().copy_(value)
        self.forget()

    def forget(self) -> None:
        """Drop the state that this step made."""
        for owner, key in self._created:
            owner.pop(key, None)

    def close(self, faults: list[Tensor]) -> bool | Tensor:
        """Undo the step if a value is not finite or a flag in `faults` is set, and tell which.

        Where values cannot be read for free, both the choice and the answer stay on the device.
        """
        faults = faults + _not_finite([tensor for tensor, _ in self._saved.values()] + self.watched)
        if len(faults) == 1 and readable(faults[0]):
            if skipped := bool(faults[0]):
                self.undo()
            return skipped
        if not faults:
            return False
        flag = torch.stack([fault.reshape(()).to(faults[0].device, torch.bool) for fault in faults]).any()
        for tensor, value in self._saved.values():
            tensor.copy_(torch.where(flag.to(tensor.device), value, tensor))
        return flag


def _not_finite(tensors: list[Tensor]) -> list[Tensor]:
    """Flags, of which one is set if any value is NaN or infinite."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_floating_point():
            by_device.setdefault(tensor.device, []).append(tensor)
        elif tensor.is_complex():
            by_device.setdefault(tensor.device, []).append(torch.view_as_real(tensor.resolve_conj()))
    flags = []
    for device, same in by_device.items():
        if tracing():  # t - t is 0 or NaN, and a sum of floats vectorises better than one of booleans
            sums = [(tensor - tensor).sum(dtype=torch.float32) for tensor in same]
            flags.append(sum(sums[1:], sums[0]) != 0)
        else:  # GradScaler's kernel, here with a scale of 1
            zero, one = _zero_and_one(device)
            flags.append(zero.clone())
            torch._amp_foreach_non_finite_check_and_unscale_(same, flags[-1], one)
    return flags


@functools.cache
def _zero_and_one(device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.zeros(1, dtype=torch.float32, device=device), torch.ones(1, dtype=torch.float32, device=device)


class Skips:
    """Counts skipped steps and warns of them, without making the host wait for a GPU."""

    def __init__(self, count: int = 0) -> None:
        self._count = count
        self._counter: Tensor | None = None  # steps skipped on the device
        self._reported = 0  # how many of those are in `_count`
        self._reading: tuple[Tensor, Any] | None = None

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Skips, (self.count,)

    @property
    def count(self) -> int:
        if self._counter is not None:
            self._reading = None
            self._catch_up(int(self._counter))
        return self._count

    @count.setter
    def count(self, count: int) -> None:
        self._count += count - self.count

    def counter(self, device: torch.device) -> Tensor:
        """The tensor that a step on the device adds its flag to."""
        if self._counter is None:
            with _disable_current_modes():
                self._counter = torch.zeros((), dtype=torch.int64, device=device)
        return self._counter

    def add(self, skipped: bool | Tensor) -> None:
        if isinstance(skipped, Tensor):
            counter = self.counter(skipped.device)
            counter.add_(skipped.to(counter.device))
        elif skipped:
            self._warn(1)

    def poll(self) -> bool:
        """Take in what the device has counted so far, and tell whether that holds a new skip."""
        if self._counter is None:
            return False
        if not self._counter.is_cuda:
            return self._catch_up(int(self._counter))
        if self._reading is None:
            value = self._counter.to("cpu", non_blocking=True)
            self._reading = value, torch.cuda.current_stream(self._counter.device).record_event()
        elif self._reading[1].query():
            value, self._reading = self._reading[0], None
            return self._catch_up(int(value))
        return False

    def _catch_up(self, total: int) -> bool:
        new, self._reported = total - self._reported, total
        if new:
            self._warn(new)
        return new > 0

    def _warn(self, new: int) -> None:
        self._count += new
        warnings.warn(
            "A step gave values that are not finite, and was skipped: weights and optimizer state are as "
            "they were. opt.skipped_steps counts them. If it keeps happening, lower the rate or check the "
            "game for NaN.",
            SkippedStepWarning,
            stacklevel=2,
        )
