"""The smooth scattering transform of the paper's Appendix L.3, on kymatio's filters."""

import numpy as np
import torch
from torch import Tensor, nn

from riemgame_wgan.extra import need
from riemgame_wgan.models.smooth import smooth_modulus

SIZE, MARGIN, PADDED, ANGLES = 28, 4, 36, 4


class Scattering(nn.Module):
    """Images of shape (batch, 1, 28, 28) to coefficients of shape (batch, 25, 9, 9).

    It is kymatio's `Scattering2D(J=2, L=4)`, not cropped, with a modulus that is smooth at zero.
    """

    def __init__(self) -> None:
        super().__init__()
        bank = need("kymatio.scattering2d.filter_bank").filter_bank(PADDED, PADDED, J=2, L=ANGLES)
        fine, coarse = (np.stack([psi["levels"][0] for psi in bank["psi"] if psi["j"] == j]) for j in (0, 1))
        low, low_halved = (level[None] for level in bank["phi"]["levels"])
        self.image_fine = Convolutions(fine, stride=1, margin=MARGIN)
        self.image_coarse = Convolutions(coarse, stride=2, margin=MARGIN)
        self.image_low = Convolutions(low, stride=4, margin=MARGIN)
        self.coarse = Convolutions(coarse, stride=2)
        self.low = Convolutions(low, stride=4)
        self.low_halved = Convolutions(low_halved, stride=2)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1:] != (1, SIZE, SIZE):
            raise ValueError(f"Images must have shape (batch, 1, 28, 28), not {tuple(images.shape)}.")
        x = images.permute(1, 2, 3, 0).contiguous()
        fine = _moduli(self.image_fine(x))
        coarse = _moduli(self.image_coarse(x))
        second_order = _moduli(self.coarse(fine))
        orders = self.image_low(x), self.low(fine), self.low_halved(coarse), self.low_halved(second_order)
        return torch.cat(orders).permute(3, 0, 1, 2)


class Convolutions(nn.Module):
    """Every channel of (channels, rows, columns, batch) convolved with every filter, in two matrix products.

    `spectra` are DFTs. One filter is taken as real; several give each its real and its imaginary part.
    The convolution is periodic, after reflecting `margin` pixels, and is subsampled by `stride`.

    With four angles a Morlet wavelet's envelope is round, so that all the rows of all the filters of one
    scale are combinations of five vectors. The first product convolves each row of the image with those
    five, and the second does the rest.
    """

    along_rows: Tensor
    along_columns: Tensor

    def __init__(self, spectra: np.ndarray, stride: int, margin: int = 0) -> None:
        super().__init__()
        filters = torch.fft.ifft2(torch.from_numpy(spectra).double())
        filters = filters.real if len(filters) == 1 else torch.stack([filters.real, filters.imag], 1).flatten(0, 1)
        _, weights, basis = torch.linalg.svd(filters.flatten(0, 1), full_matrices=False)
        basis = basis[weights > 1e-6 * weights[0]]  # The rest is the rounding of kymatio's float32 filters.
        along_rows = _circulant(basis, stride, margin)
        along_columns = _circulant((filters @ basis.T).mT, stride, margin).permute(0, 2, 3, 1)
        dtype = torch.get_default_dtype()
        self.register_buffer("along_rows", along_rows.flatten(0, 1).to(dtype), persistent=False)
        self.register_buffer("along_columns", along_columns.flatten(2).flatten(0, 1).to(dtype), persistent=False)
        self.size = filters.shape[-1] // stride

    def forward(self, x: Tensor) -> Tensor:
        channels, batch = x.shape[0], x.shape[-1]
        rows = (self.along_rows @ x).view(channels, -1, self.size * batch)
        return (self.along_columns @ rows).view(-1, self.size, self.size, batch)


def _moduli(parts: Tensor) -> Tensor:
    return smooth_modulus(*parts.unflatten(0, (-1, 2)).unbind(1))


def _circulant(filters: Tensor, stride: int, margin: int) -> Tensor:
    """For each one-dimensional filter, the matrix that pads by reflection, convolves and subsamples."""
    n = filters.shape[-1]
    pad = nn.functional.pad(torch.eye(n - 2 * margin, dtype=filters.dtype), (margin, margin), "reflect").T
    return filters[..., (torch.arange(0, n, stride)[:, None] - torch.arange(n)) % n] @ pad
