"""Circular convolutions, which the Fourier transform turns into one channel matrix a frequency."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...operators.linear import LinearMap, at_least_float32


class Circulant(LinearMap):
    """A circular convolution, given by its channel matrix at each frequency of `rfft2`.

    Attributes:
        symbol: Complex, shaped (frequencies, channels, channels).
    """

    def __init__(self, symbol: Tensor) -> None:
        self.symbol = symbol

    def __call__(self, z: Tensor) -> Tensor:
        if len(z) == 0:  # The FFT refuses an empty batch.
            return z.clone()
        spectrum = torch.fft.rfft2(z.to(self.symbol.dtype.to_real()))
        mixed = torch.bmm(spectrum.flatten(2).permute(2, 0, 1).contiguous(), self.symbol.mT)
        return torch.fft.irfft2(mixed.permute(1, 2, 0).reshape(spectrum.shape), z.shape[2:]).to(z.dtype)

    @property
    def T(self) -> Circulant:
        return Circulant(self.symbol.mH.resolve_conj())


def kernel_symbol(kernel: Tensor, grid: tuple[int, ...]) -> Tensor:
    """The kernel's transform, summed over its few taps. Taps wrap round a grid of any size."""
    like = at_least_float32(kernel)
    taps = torch.arange(kernel.shape[-1], dtype=like.dtype, device=like.device) - kernel.shape[-1] // 2
    rows = torch.fft.fftfreq(grid[0], dtype=like.dtype, device=like.device)[:, None] * taps
    columns = torch.fft.rfftfreq(grid[1], dtype=like.dtype, device=like.device)[:, None] * taps
    turns = (rows[:, None, :, None] + columns[None, :, None, :]).flatten(2).flatten(0, 1)
    phases = torch.exp(2j * math.pi * turns)  # Positive, because these convolutions are correlations.
    return (phases @ like.flatten(2).flatten(0, 1).T.to(phases.dtype)).unflatten(1, kernel.shape[:2])
