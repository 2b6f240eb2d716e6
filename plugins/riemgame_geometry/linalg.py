"""Matrix helpers that take batches and complex numbers, and keep TF32 and bfloat16 out of their products."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from riemgame import tracing

Method = TypeVar("Method", bound=Callable[..., Tensor])


def wide(t: Tensor) -> Tensor:
    """`t` in double precision."""
    return t.to(torch.complex128 if t.is_complex() else torch.float64)


def products_are_exact(t: Tensor) -> bool:
    """Whether a matrix product of such tensors is sure to have the full precision of their dtype."""
    if t.dtype in (torch.float64, torch.complex128):
        return True
    if tracing():  # the graph may be replayed under other settings
        return False
    backend: Any = torch.backends.mkldnn if t.is_cpu else torch.backends.cuda
    return backend.matmul.fp32_precision in ("none", "ieee")


def full_precision(method: Method) -> Method:
    """Run a method of tensors in double precision whenever torch may cut its products short."""

    @functools.wraps(method)
    def wrapped(self: Any, x: Tensor, *rest: Tensor) -> Tensor:
        if products_are_exact(x):
            return method(self, x, *rest)
        result = method(self, wide(x), *map(wide, rest))
        return result.to(x.dtype if result.is_complex() else x.dtype.to_real())

    return cast(Method, wrapped)


def gram(a: Tensor, b: Tensor) -> Tensor:
    """AᴴB. For single columns it is a plain sum, which a compiler can fuse."""
    if a.shape[-1] == 1:
        return (a.conj() * b).sum(-2, keepdim=True)
    return a.mH @ b


def addmm(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """βC + αAB, in one operation where torch has one."""
    if a.shape[-1] == 1:
        return torch.addcmul(c if beta == 1 else beta * c, a, b, value=alpha)
    if a.ndim == 2:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    if a.ndim == 3:
        return torch.baddbmm(c, a, b, beta=beta, alpha=alpha)
    return torch.add(c if beta == 1 else beta * c, a @ b, alpha=alpha)


def sym(a: Tensor) -> Tensor:
    """(A + Aᴴ)/2."""
    half = a / 2
    return half + half.mH


def eye(a: Tensor) -> Tensor:
    """The identity with as many columns as `a`."""
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def dot(u: Tensor, v: Tensor) -> Tensor:
    """Re Σ conj(u)·v."""
    return (u.conj() * v).sum().real


def without_normal(x: Tensor, v: Tensor) -> Tensor:
    """V − X sym(XᴴV): the part of V that is tangent to the Stiefel manifold at X."""
    a = gram(x, v)
    return addmm(v, x, a + a.mH, alpha=-0.5)


def require_finite(x: Tensor) -> None:
    """Raise the `ValueError` of a weight that holds NaN or infinity."""
    if not x.isfinite().all():
        raise ValueError("It holds NaN or infinity, so it has no nearest point. Initialise it again.")
