"""One class of MNIST or Fashion-MNIST, from IDX files, split as in the paper."""

import gzip
import hashlib
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from riemgame_wgan.extra import need

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
PUBLISHED_MD5 = {  # of FILES, uncompressed, under torchvision's names for the data sets
    "MNIST": (
        "6bbc9ace898e44ae57da46a324031adb",
        "a25bea736e30d166cdddb491f175f624",
        "2646ac647ad5339dbf082846283269ea",
        "27ae3e4e09519cfbb04c329615203637",
    ),
    "FashionMNIST": (
        "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "9018921c3c673c538a1fc5bad174d6f9",
        "8181f5470baa50b63fa0f6fddb340f0a",
        "15d484375f8d13e6eb1aabb0c3f46965",
    ),
}


@dataclass(frozen=True)
class Images:
    """Three sets of images, each of shape (count, 1, 28, 28) and in [0, 1]."""

    train: Tensor
    validation: Tensor
    test: Tensor
    checksums: tuple[str, ...]
    """The MD5 sums of the four files, uncompressed."""


def to_pixels(images: Tensor) -> Tensor:
    """Values in [0, 1] as the bytes that an image file holds."""
    return images.mul(255).round().byte()


def cache_folder() -> Path:
    """Where downloads and statistics are kept. `TORCH_HOME` moves it."""
    return Path(torch.hub.get_dir()) / "riemgame"


def load_images(name: str, folder: Path | str | None = None, label: int = 0) -> Images:
    """The images of one label of "MNIST" or "FashionMNIST", from `folder` or else downloaded.

    The last sixth of the training file is for validation: of MNIST's zeros, that leaves 4,932 and 991.
    """
    folder = _download(name) if folder is None else Path(folder).expanduser()
    paths = [_find(name, folder, file) for file in FILES]
    contents = [_read(path) for path in paths]
    checksums = tuple(hashlib.md5(content, usedforsecurity=False).hexdigest() for content in contents)
    for path, checksum in zip(paths, checksums, strict=True):
        for other in PUBLISHED_MD5.keys() - {name}:
            if checksum in PUBLISHED_MD5[other]:
                raise ValueError(f"{path} belongs to {other}, not {name}. Give --data the folder of {name}.")
    arrays = list(map(_parse, paths, contents, [(28, 28), ()] * 2))
    for i in (0, 2):
        if len(arrays[i]) != len(arrays[i + 1]):
            raise ValueError(
                f"{paths[i]} has {len(arrays[i])} images and {paths[i + 1]} {len(arrays[i + 1])} labels. "
                "Take both from one data set."
            )
    images, labels, test_images, test_labels = arrays
    cut = len(images) * 5 // 6
    splits = (images[:cut], labels[:cut]), (images[cut:], labels[cut:]), (test_images, test_labels)
    train, validation, test = (torch.from_numpy(x[y == label]).unsqueeze(1) / 255 for x, y in splits)
    if min(counts := (len(train), len(validation), len(test))) < 2:
        raise ValueError(
            f"{folder} has {counts} images of label {label} for training, validation and test. "
            "Each needs two or more: is it the right data set?"
        )
    return Images(train, validation, test, checksums)


def _download(name: str) -> Path:
    root = cache_folder()
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{name}.lock"):  # Every rank of a distributed run comes here.
        if not all(_candidates(name, root, file) for file in FILES):
            try:
                getattr(need("torchvision.datasets"), name)(root, download=True)
            except (RuntimeError, OSError) as error:
                raise OSError(
                    f"Could not download {name}. Put {', '.join(f'{file}.gz' for file in FILES)} in "
                    f"{root / name / 'raw'}, or in any folder that you pass as --data DIR. The cause: {error}"
                ) from error
    return root


def _candidates(name: str, folder: Path, file: str) -> list[Path]:
    names = file, f"{file}.gz", file.replace("-idx", ".idx")
    places = folder, folder / "raw", folder / name / "raw"
    return [place / each for place in places for each in names if (place / each).is_file()]


def _find(name: str, folder: Path, file: str) -> Path:
    if found := _candidates(name, folder, file):
        return found[0]
    raise FileNotFoundError(
        f"There is no {file} or {file}.gz in {folder}. Give --data a folder with {name}'s four files "
        f"({', '.join(FILES)}), or leave it out to download them."
    )


def _read(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or is no gzip file ({error}). Fetch it again.") from error


def _parse(path: Path, content: bytes, item: tuple[int, ...]) -> np.ndarray:
    """An IDX file of unsigned bytes, as an array of shape (count, *item)."""
    header = struct.Struct(f">{2 + len(item)}I")
    magic, count, *shape = header.unpack_from(content.ljust(header.size))
    if magic != 0x801 + len(item) or tuple(shape) != item:
        holds = "28×28 images" if item else "labels"
        raise ValueError(f"{path} is not an IDX file of {holds}: it starts with {content[:16]!r}. Fetch it again.")
    if len(content) != (size := header.size + count * math.prod(item)):
        raise ValueError(f"{path} holds {len(content)} bytes, and its header promises {size}. Fetch it again.")
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(count, *item)
