"""Spectral convolutions of fields shaped (batch, *grid, channels), in any number of dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...solvers.checks import check_counts

# An FFT is faster than matrix products that need more multiply-adds than this, per point and axis.
_FFT_BREAK_EVEN = 72


class FourierBasis:
    """The Fourier coefficients of a real field at the given frequencies, by FFT.

    Coefficients are complex and shaped (modes, batch, channels). The first axis has no negative
    frequencies: each of its positive ones stands for its conjugate too.
    """

    def __init__(self, like: Tensor, frequencies: Sequence[range]) -> None:
        self.grid = like.shape[1:-1]
        self.dtype = like.dtype
        self.wide = torch.promote_types(like.dtype, torch.float32)  # Half precision has no complex product.
        self.counts = [len(band) for band in frequencies]
        self.bands = [torch.arange(band.start, band.stop, device=like.device) for band in frequencies]

    def analyse(self, field: Tensor) -> Tensor:
        values = torch.fft.rfft(field.to(self.wide), dim=1, norm="forward")[:, : self.counts[0]]
        for axis, band in enumerate(self.bands[1:], 2):
            values = torch.fft.fft(values, dim=axis, norm="forward")
            values = values.index_select(axis, band % self.grid[axis - 1])
        return values.flatten(1, -2).transpose(0, 1)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        values = coefficients.transpose(0, 1).unflatten(1, self.counts)
        for axis, band in enumerate(self.bands[1:], 2):
            size = self.grid[axis - 1]
            full = values.new_zeros(*values.shape[:axis], size, *values.shape[axis + 1 :])
            values = torch.fft.ifft(full.index_copy(axis, band % size, values), dim=axis, norm="forward")
        # Backends treat an imaginary part of the zero frequency differently, so remove it first.
        values = torch.cat((values[:, :1].real, values[:, 1:]), 1)
        return torch.fft.irfft(values, self.grid[0], dim=1, norm="forward").to(self.dtype)


class MatrixBasis(FourierBasis):
    """The same coefficients by one real matrix product for each axis, skipping the discarded modes.

    Each product leaves the real and imaginary parts just ahead of the next axis, so that no
    transposition is needed in between.
    """

    def __init__(self, like: Tensor, frequencies: Sequence[range]) -> None:
        super().__init__(like, frequencies)
        self._stages: list[tuple[Tensor, Tensor, int, int]] = []
        for axis, (band, size) in enumerate(zip(self.bands, self.grid, strict=True)):
            turns = band[:, None] * torch.arange(size, device=like.device) % size
            angle = turns.to(self.wide) * (2 * math.pi / size)
            cos = angle.cos()
            sin = angle.sin()
            matrix = torch.stack((cos, -sin), 1)
            if axis:
                matrix = inverse = torch.cat((matrix, torch.stack((sin, cos), 1)), 2)
            else:
                inverse = matrix * (1 + band.sign())[:, None, None]
            analysis = (matrix / size).flatten(0, 1).to(self.dtype)
            synthesis = inverse.flatten(0, 1).to(self.dtype).T.contiguous()
            before = math.prod(self.counts[:axis])
            after = math.prod(like.shape[axis + 2 :])
            self._stages.append((analysis, synthesis, before, after))

    def analyse(self, field: Tensor) -> Tensor:
        values = field
        for matrix, _, before, after in self._stages:
            values = _left_multiply(matrix, values, field.shape[0] * before, after)
        parts = values.view(field.shape[0], math.prod(self.counts), 2, field.shape[-1]).to(self.wide)
        return torch.complex(*parts.unbind(2)).transpose(0, 1)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        values = torch.view_as_real(coefficients).permute(1, 0, 3, 2).to(self.dtype)
        batch, _, _, channels = values.shape
        for _, matrix, before, after in self._stages[::-1]:
            values = _left_multiply(matrix, values, batch * before, after)
        return values.view(batch, *self.grid, channels)


def _left_multiply(matrix: Tensor, values: Tensor, blocks: int, width: int) -> Tensor:
    return torch.bmm(matrix.expand(blocks, -1, -1), values.reshape(blocks, matrix.shape[1], width))


def _cheaper_basis(like: Tensor, frequencies: Sequence[range]) -> FourierBasis:
    cost = 0.0
    share = 1.0  # Of the values that are left after the axes so far.
    for band, size in zip(frequencies, like.shape[1:-1], strict=True):
        cost += (4 if cost else 2) * len(band) * share  # Only the first axis has real input.
        share *= len(band) / size
    by_fft = cost > _FFT_BREAK_EVEN * len(frequencies) and like.numel() > 0
    return (FourierBasis if by_fft else MatrixBasis)(like, frequencies)


class FourierMap(NamedTuple):
    """v ↦ 𝔉⁻¹(R 𝔉v), where `weight` holds a complex channel matrix R for each mode."""

    basis: FourierBasis
    weight: Tensor

    def __call__(self, field: Tensor) -> Tensor:
        return self.basis.synthesise(torch.bmm(self.basis.analyse(field), self.weight))

    def transposed(self) -> FourierMap:
        return FourierMap(self.basis, self.weight.mH.contiguous())


class SpectralConvolution(nn.Module):
    """The weights of a `FourierMap`, shaped (*frequencies, in, out, real and imaginary).

    Frequencies run from 0 to m − 1 along the first axis, and from −m to m − 1 along the others.
    """

    def __init__(self, channels: int, modes: Sequence[int]) -> None:
        super().__init__()
        self.modes = tuple(modes)
        shape = (modes[0], *(2 * count for count in modes[1:]), channels, channels, 2)
        self.weight = nn.Parameter(torch.randn(shape) / channels**2)

    def on_grid(self, like: Tensor) -> FourierMap:
        """The map on `like`'s grid, without the frequencies from Nyquist's up, which it cannot hold."""
        weight: Tensor = self.weight
        frequencies = []
        for axis, (count, size) in enumerate(zip(self.modes, like.shape[1:-1], strict=True)):
            lowest = -count if axis else 0
            highest = (size - 1) // 2
            band = range(max(lowest, -highest), min(count, highest + 1))
            if len(band) < weight.shape[axis]:
                weight = weight.narrow(axis, band.start - lowest, len(band))
            frequencies.append(band)
        basis = _cheaper_basis(like, frequencies)
        matrices = torch.view_as_complex(weight.flatten(0, -4).to(basis.wide).contiguous())
        return FourierMap(basis, matrices)

    def forward(self, field: Tensor) -> Tensor:
        return self.on_grid(field)(field)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[-2]}, modes={self.modes}"


class FourierLayer(nn.Module):
    """M(Kv) + Wv + b, where M is the identity or a pointwise network of `pointwise_width`."""

    def __init__(self, channels: int, modes: Sequence[int], pointwise_width: int | None) -> None:
        super().__init__()
        self.spectral = SpectralConvolution(channels, modes)
        self.local = nn.Linear(channels, channels)
        self.pointwise: nn.Module = nn.Identity()
        if pointwise_width is not None:
            check_counts(pointwise_width=pointwise_width)
            self.pointwise = nn.Sequential(
                nn.Linear(channels, pointwise_width), nn.GELU(), nn.Linear(pointwise_width, channels)
            )

    def forward(self, field: Tensor) -> Tensor:
        return self.combine(self.spectral, field)

    def combine(self, spectral: Callable[[Tensor], Tensor], field: Tensor) -> Tensor:
        """The layer, with `spectral` for K."""
        return self.pointwise(spectral(field)) + self.local(field)


class Pointwise(nn.Linear):
    """A linear map of the channels of a (batch, channels, *grid) field. Its output has channels last
    in memory, as the Fourier layers need."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)
