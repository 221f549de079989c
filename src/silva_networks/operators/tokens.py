"""Checking the indices that go into an embedding."""

from __future__ import annotations

from torch import Tensor

from .._torch.modes import is_exporting, uncompiled, unwrapped


@uncompiled
def check_indices(name: str, indices: Tensor, count: int) -> None:
    """Raises `ValueError` unless every index is in `range(count)`."""
    if is_exporting():  # An export cannot read values; the embedding checks them.
        return
    values = unwrapped(indices)
    invalid = values[(values < 0) | (values >= count)]
    if len(invalid):
        raise ValueError(f"{name} must be from 0 to {count - 1}; got {int(invalid[0])}.")
