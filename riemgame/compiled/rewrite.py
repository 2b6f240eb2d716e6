"""Other forms of operations, for where Inductor makes faster code of those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _small_product(a: Tensor, b: Tensor) -> Any:
    """A matrix product as a sum of products, which fuses with its neighbours, if a library call costs more."""
    sizes = sorted((a.shape[-2], a.shape[-1], b.shape[-1]))
    if a.dtype not in (torch.float32, torch.float64) or sizes[0] * sizes[1] > 64 or sizes[0] == 0:
        return NotImplemented
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def _small_affine(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    product = _small_product(a, b) if beta != 0 else NotImplemented
    return product if product is NotImplemented else torch.add(bias if beta == 1 else beta * bias, product, alpha=alpha)


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _small_product,
    aten.bmm.default: _small_product,
    aten.addmm.default: _small_affine,
    aten.baddbmm.default: _small_affine,
}
