"""Reads MNIST from its IDX files."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from ..catalog import TaskError

Labelled = tuple[Tensor, Tensor]  # Images, and their labels.


def split_mnist(root: Path, validate_one_in: int) -> tuple[Labelled, Labelled, Labelled]:
    """The training, validation and test sets. Validation takes the end of the training file."""
    images, labels = read_mnist(root, "train")
    cut = len(images) - len(images) // validate_one_in
    return (images[:cut], labels[:cut]), (images[cut:], labels[cut:]), read_mnist(root, "t10k")


def read_mnist(root: Path, part: str) -> Labelled:
    """The uint8 images and the labels of `train` or `t10k`."""
    images = _read(root, f"{part}-images-idx3-ubyte", 3)
    labels = _read(root, f"{part}-labels-idx1-ubyte", 1)
    if images.shape != (len(labels), 28, 28) or len(labels) < 12 or labels.max() > 9:
        raise TaskError(
            f"Expected at least 12 images of 28 × 28 in {root}, each with a label from 0 to 9; got "
            f"{part} images of shape {tuple(images.shape)} and {len(labels)} labels up to {labels.max()}."
        )
    return images, labels.long()


def _read(root: Path, name: str, axes: int) -> Tensor:
    folders = (root / "MNIST" / "raw", root / "raw", root)
    places = (folder / f"{name}{suffix}" for folder in folders for suffix in ("", ".gz"))
    path = next(filter(Path.is_file, places), None)
    if path is None:
        raise TaskError(f"Expected {name} or {name}.gz in {folders[0]}; found neither. Check --data.")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{1 + axes}I", content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise TaskError(f"{path} cannot be read ({error}). Download it again.") from error
    values = bytearray(content[4 * (1 + axes) :])
    if magic != 0x800 + axes or not values or len(values) != math.prod(shape):
        raise TaskError(
            f"{path} is cut short or is not an IDX file of bytes with {axes} axes. Download it again."
        )
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)
