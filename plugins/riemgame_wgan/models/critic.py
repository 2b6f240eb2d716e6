"""The scattering critic of the paper's Appendix L.3."""

import torch
from torch import Tensor, nn

from riemgame_wgan.models.scattering import Scattering
from riemgame_wgan.models.smooth import smooth_relu


class ScatteringCritic(nn.Module):
    """D(φ) = ⟨v, σ(w ⋆ P(φ) + b)⟩, where w is `conv.weight`, on St(256, 625), and v is `head.weight`."""

    def __init__(self) -> None:
        super().__init__()
        self.scattering = Scattering()
        self.conv = nn.Conv2d(25, 256, 5, stride=2, padding=2)
        self.head = nn.Linear(256 * 5 * 5, 1, bias=False)

    def embed(self, coefficients: Tensor) -> Tensor:
        """σ(w ⋆ P + b), of shape (batch, 256, 5, 5), from the scattering coefficients P."""
        return smooth_relu(self.conv(coefficients.contiguous(memory_format=torch.channels_last)))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.embed(self.scattering(images)).flatten(1))
