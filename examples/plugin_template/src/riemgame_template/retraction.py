"""A retraction for a manifold that riemgame already has."""

from torch import Tensor
from torch.linalg import vector_norm

from riemgame import Retraction


class Capped(Retraction):
    """R(x, u) ∝ x + u/√(1 + ‖u‖²) on the sphere, so that no step turns x by more than 45°."""

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        # A point of the sphere is the last dimension. Any others are a batch.
        y = x + u / (1 + vector_norm(u, dim=-1, keepdim=True) ** 2).sqrt()
        return y / vector_norm(y, dim=-1, keepdim=True)
