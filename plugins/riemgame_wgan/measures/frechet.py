"""The Fréchet distance between the Inception features of real and of generated images."""

import hashlib
import io
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.optim import Optimizer

from riemgame import write_atomically
from riemgame_wgan.data import cache_folder, to_pixels
from riemgame_wgan.games import ImageGame
from riemgame_wgan.measures import inception
from riemgame_wgan.runs.ranks import say
from riemgame_wgan.runs.tf32 import allow_tf32

SPLITS = ("train", "validation", "test")


class Gaussian(NamedTuple):
    """A mean, and a matrix R whose RᵀR is the covariance."""

    mean: Tensor
    root: Tensor

    @classmethod
    def fit(cls, features: Tensor) -> "Gaussian":
        """The sample mean and covariance of the rows, in float64 on the CPU."""
        features = features.cpu().double()
        mean = features.mean(0)
        return cls(mean, torch.linalg.qr((features - mean) / (len(features) - 1) ** 0.5, mode="r").R)

    def distance(self, other: "Gaussian") -> float:
        """‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2(Σ₁Σ₂)^½).

        The trace of that root is the nuclear norm of R₁R₂ᵀ, which stays accurate when, with fewer images
        than features, the covariances are singular.
        """
        traces = self.root.square().sum() + other.root.square().sum()
        cross = torch.linalg.svdvals(self.root @ other.root.T).sum()
        return ((self.mean - other.mean).square().sum() + traces - 2 * cross).item()


class FrechetScore:
    """For each split, the mean and standard deviation over draws of as many fake images as real ones.

    Fake images are rounded to 8 bits first, as the real ones are, and as the files that pytorch-fid reads would be.
    """

    def __init__(
        self, name: str, experiment: Any, weights: Callable[[], Path], build: Callable[[Path], nn.Module]
    ) -> None:
        if not hasattr(experiment, "images"):
            raise ValueError(f"The measure {name!r} needs images, and this experiment has none. Leave it out.")
        self.name, self.device, self.draws = name, experiment.torch_device, experiment.score_draws
        self.real = {split: getattr(experiment.images, split)[: experiment.score_samples] for split in SPLITS}
        self.count = max(map(len, self.real.values()))
        self.batch_size = 8 if self.device.type == "cpu" else 128
        path = weights()
        self.network = build(path).to(self.device)
        self.digest = hashlib.sha256(path.read_bytes())
        cache_folder().mkdir(parents=True, exist_ok=True)

    @torch.no_grad()
    def __call__(self, game: ImageGame, opt: Optimizer | None = None) -> dict[str, float]:
        sizes = [len(part) for part in torch.arange(self.count).split(128)]
        draws = [
            torch.cat([self._features(to_pixels(game.fake(size)) / 255) for size in sizes]) for _ in range(self.draws)
        ]
        values = {}
        for split, images in self.real.items():
            real = self._statistics(images)
            scores = [real.distance(Gaussian.fit(features[: len(images)])) for features in draws]
            values[f"{self.name}_{split}"] = statistics.fmean(scores)
            if len(scores) > 1:
                values[f"{self.name}_{split}_sd"] = statistics.stdev(scores)
        return values

    def seconds(self, game: ImageGame, calls: int) -> float:
        """The cost of so many calls, with that of the real images' statistics that are not yet cached."""
        uncached = sum(len(images) for images in self.real.values() if not self._cache(images).exists())
        batch = self.real["train"][: self.batch_size]
        self._features(batch)
        start = time.perf_counter()
        self._features(batch)
        return (time.perf_counter() - start) * (uncached + calls * self.draws * self.count) / len(batch)

    def _features(self, images: Tensor) -> Tensor:
        with allow_tf32(False):  # Scores and their cache must not depend on how the generator was trained.
            return torch.cat([self.network(part.to(self.device)) for part in images.split(self.batch_size)]).cpu()

    def _cache(self, images: Tensor) -> Path:
        digest = self.digest.copy()
        digest.update(images.numpy().tobytes())
        return cache_folder() / f"{self.name}-{self.device.type}-{digest.hexdigest()[:20]}.pt"

    def _statistics(self, images: Tensor) -> Gaussian:
        path = self._cache(images)
        with FileLock(path.with_suffix(".lock")):  # Runs that start together share the work.
            if not path.exists():
                say(f"Computing {self.name}'s statistics of {len(images)} real images, once.")
                content = io.BytesIO()
                torch.save(list(Gaussian.fit(self._features(images))), content)
                write_atomically(path, content.getvalue())
        return Gaussian(*torch.load(path, weights_only=True))


class Fid(FrechetScore):
    """FID, on pytorch-fid's Inception."""

    def __init__(self, experiment: Any) -> None:
        super().__init__(
            "fid",
            experiment,
            lambda: experiment.fid_weights or inception.fid_weights(),
            inception.fid_inception,
        )


class ImagenetDistance(FrechetScore):
    """The same formula on torchvision's ImageNet Inception. It is not FID, and can't be compared with it."""

    def __init__(self, experiment: Any) -> None:
        super().__init__("imagenet_distance", experiment, inception.imagenet_weights, inception.imagenet_inception)
