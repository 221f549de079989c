"""Checking the indices that go into an embedding."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch.modes import uncompiled, unwrapped


@uncompiled
def check_indices(name: str, indices: Tensor, count: int) -> None:
    """Raises `ValueError` unless every index is in `range(count)`."""
    if torch.compiler.is_exporting():  # An export cannot read values; the embedding checks them.
        return
    values = unwrapped(indices)
    invalid = values[(values < 0) | (values >= count)]
    if len(invalid):
        raise ValueError(f"{name} must be from 0 to {count - 1}; got {int(invalid[0])}.")
