"""Whether a GPU may round the factors of float32 operations to TF32, which keeps 10 of their 23 bits."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def allow_tf32(allowed: bool) -> Iterator[None]:
    """Set it for matrix products and convolutions alike. Left alone, torch rounds the second and not the first."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    before = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    try:
        matmul.allow_tf32 = cudnn.allow_tf32 = allowed
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # Inductor's advice to switch it on
            yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
