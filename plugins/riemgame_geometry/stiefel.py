"""The Stiefel manifold XᴴX = I and its canonical metric. A point is a tall matrix."""

import torch
from torch import Tensor

from riemgame import Manifold, Metric
from riemgame_geometry.linalg import (
    addmm,
    dot,
    eye,
    full_precision,
    gram,
    require_finite,
    wide,
    without_normal,
)


class Stiefel(Manifold):
    """Orthonormal rows for a wide weight, orthonormal columns for a tall one; unitary if it is complex.

    A tensor is read as `(shape[0], rest)`, a vector as one row.
    """

    name = "stiefel"
    metric = "riemgame_geometry:canonical"
    retraction = "riemgame_geometry:polar"
    fixed_norm = True

    def check(self, weight: Tensor) -> None:
        if weight.ndim == 0 or weight.numel() == 0:
            raise ValueError(
                f"Its shape {tuple(weight.shape)} is not that of a vector or a matrix with entries. "
                "Leave it Euclidean."
            )

    def pack(self, weights: Tensor, shape: torch.Size) -> Tensor:
        if len(shape) == 1:
            return weights.unsqueeze(-1)
        matrices = weights if len(shape) == 2 else weights.flatten(1 - len(shape))
        return matrices.mT if shape[0] ** 2 < shape.numel() else matrices

    def unpack(self, points: Tensor, shape: torch.Size) -> Tensor:
        if len(shape) == 1:
            return points.squeeze(-1)
        matrices = points.mT if shape[0] ** 2 < shape.numel() else points
        return matrices if len(shape) == 2 else matrices.unflatten(-1, shape[1:])

    def deviation(self, x: Tensor) -> Tensor:
        x = wide(x)
        return (gram(x, x) - eye(x)).abs().max()

    def project(self, x: Tensor) -> Tensor:
        """The polar factor. A matrix of low rank has many nearest points, and gets one of them."""
        require_finite(x)
        largest = x.abs().amax((-2, -1), keepdim=True)
        if not largest.all():
            raise ValueError(
                "It is all zeros, so no orthonormal matrix is nearest to it. "
                "Initialise it first, as with torch.nn.init.orthogonal_."
            )
        left, _, right = torch.linalg.svd(wide(x / largest), full_matrices=False)
        y = left @ right
        return addmm(y, y, gram(y, y) - eye(y), alpha=-0.5).to(x.dtype)  # removes the SVD's own rounding

    @full_precision
    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return without_normal(x, v)


class CanonicalMetric(Metric):
    """⟨U, V⟩ = Re tr Uᴴ(I − XXᴴ/2)V, whose gradient is G − XGᴴX."""

    @full_precision
    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return dot(u, v) - dot(gram(x, u), gram(x, v)) / 2

    @full_precision
    def gradient(self, x: Tensor, euclidean: Tensor) -> Tensor:
        return addmm(euclidean, x, gram(euclidean, x), alpha=-1)
