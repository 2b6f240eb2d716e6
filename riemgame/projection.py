"""Putting weights on their manifolds, and noticing when someone else has written to them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from riemgame.players import HALF, CurvedBlock, Slot


def tolerance(dtype: torch.dtype) -> float:
    """The deviation up to which a weight counts as lying on its manifold."""
    return (4 if dtype in HALF else 64) * torch.finfo(dtype).eps


def project(blocks: Iterable[CurvedBlock], *, only_changed: bool = False) -> None:
    """Move each tensor that is not frozen to its nearest point: all of them, or on an error none."""
    nearest = [
        (slot, _nearest(block, slot))
        for block in blocks
        for slot in block.slots
        if (not only_changed or _changed(slot)) and slot.active
    ]
    for slot, point in nearest:
        weight = slot.param.detach()
        if point is not None:
            weight.copy_(point)
        if slot.seen is not None and _comparable(slot.seen, weight):
            slot.seen.copy_(weight)
        else:
            slot.seen = weight.clone()
        slot.version = None


def distrust(blocks: Iterable[CurvedBlock]) -> None:
    """Have the next step compare the values of these weights with those last seen, even on a GPU."""
    for block in blocks:
        for slot in block.slots:
            slot.version = None


def _comparable(seen: Tensor, param: Tensor) -> bool:
    return seen.dtype == param.dtype and seen.device == param.device


def _changed(slot: Slot) -> bool:
    """On a GPU, values are compared only after a visible write; the guard catches the others."""
    seen, param = slot.seen, slot.param
    if seen is None or not _comparable(seen, param):
        return True
    return (param.is_cpu or slot.version != param._version) and not seen.equal(param)


def precise(tensor: Tensor) -> Tensor:
    """The tensor's value in double precision."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64))


def lies_on(block: CurvedBlock, x: Tensor, dtype: torch.dtype) -> bool:
    """Whether the point `x` is on the block's manifold, for a weight that is held in `dtype`."""
    return bool(block.manifold.deviation(x) <= tolerance(dtype))


def _nearest(block: CurvedBlock, slot: Slot) -> Tensor | None:
    """None for a tensor that is already there."""
    manifold, x = block.manifold, block.stack([precise(slot.param)])
    try:
        if not x.isfinite().all():
            raise ValueError("It holds NaN or infinite values.")
        if lies_on(block, x, slot.param.dtype):
            return None
        return manifold.unpack(manifold.project(x), block.shape)
    except ValueError as error:
        raise ValueError(f"Cannot put {slot.label} on the manifold {manifold!r}. {error}") from error
