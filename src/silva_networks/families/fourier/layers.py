"""Spectral convolutions of fields shaped (batch, *grid, channels), in any number of dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...operators.layer import is_plain
from ...solvers.checks import check_counts

# Multiply-adds a grid point and axis beyond which an FFT beats computing only the retained modes.
_FFT_BREAK_EVEN = 72


class FourierBasis:
    """The Fourier coefficients of a real field at the given frequencies, by FFT.

    Coefficients are complex and shaped (modes, batch, channels). The first axis has no negative
    frequencies: each of its positive ones stands for its conjugate too.
    """

    def __init__(self, like: Tensor, frequencies: Sequence[range]) -> None:
        self.grid, self.dtype = like.shape[1:-1], like.dtype
        self.wide = torch.promote_types(like.dtype, torch.float32)
        self.counts = [len(band) for band in frequencies]
        self.bands = [torch.arange(band.start, band.stop, device=like.device) for band in frequencies]

    def squared_norms(self) -> Tensor:
        """For each mode, the factor by which the transpose of `synthesise` exceeds `analyse`."""
        norms = math.prod(self.grid) * (1 + self.bands[0].sign().to(self.wide))
        return norms.repeat_interleave(math.prod(self.counts[1:]))[:, None, None]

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
        # Backends disagree on what an imaginary zero mode means, so they are never shown one.
        values = torch.cat((values[:, :1].real, values[:, 1:]), 1)
        return torch.fft.irfft(values, self.grid[0], dim=1, norm="forward").to(self.dtype)


class MatrixBasis(FourierBasis):
    """The same by one real matrix product an axis, which never computes a discarded mode.

    Each product leaves the real and imaginary parts just ahead of the next axis, so that no
    transposition is needed in between.
    """

    def __init__(self, like: Tensor, frequencies: Sequence[range]) -> None:
        super().__init__(like, frequencies)
        self._stages: list[tuple[Tensor, Tensor, int, int]] = []
        for axis, (band, size) in enumerate(zip(self.bands, self.grid, strict=True)):
            turns = band[:, None] * torch.arange(size, device=like.device) % size
            angle = turns.to(self.wide) * (2 * math.pi / size)
            cos, sin = angle.cos(), angle.sin()
            matrix = torch.stack((cos, -sin), 1)
            if axis:
                matrix = inverse = torch.cat((matrix, torch.stack((sin, cos), 1)), 2)
            else:
                inverse = matrix * (1 + band.sign())[:, None, None]
            down, up = (m.flatten(0, 1).to(self.dtype) for m in (matrix / size, inverse))
            before, after = math.prod(self.counts[:axis]), math.prod(like.shape[axis + 2 :])
            self._stages.append((down, up.T.contiguous(), before, after))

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
    cost, share = 0.0, 1.0
    for band, size in zip(frequencies, like.shape[1:-1], strict=True):
        cost += (4 if cost else 2) * len(band) * share
        share *= len(band) / size
    by_fft = cost > _FFT_BREAK_EVEN * len(frequencies) and like.numel() > 0
    return (FourierBasis if by_fft else MatrixBasis)(like, frequencies)


class FourierMap(NamedTuple):
    """v ↦ 𝔉⁻¹(R 𝔉v), where `weight` holds a complex channel matrix R for each mode."""

    basis: FourierBasis
    weight: Tensor

    def __call__(self, field: Tensor) -> Tensor:
        return self.basis.synthesise(torch.bmm(self.basis.analyse(field), self.weight))


class SpectralConvolution(nn.Module):
    """The weights of a `FourierMap`, shaped (*frequencies, in, out, real and imaginary).

    Frequencies run from 0 to m − 1 along the first axis, and from −m to m − 1 along the others.
    """

    def __init__(self, channels: int, modes: Sequence[int]) -> None:
        super().__init__()
        self.modes = tuple(modes)
        shape = (modes[0], *(2 * count for count in modes[1:]), channels, channels, 2)
        self.weight = nn.Parameter(torch.randn(shape) / channels**2)

    def prepare(self, like: Tensor) -> FourierMap:
        """The map on `like`'s grid. It keeps the frequencies under Nyquist's, whose sign is lost."""
        weight: Tensor = self.weight
        frequencies = []
        for axis, (count, size) in enumerate(zip(self.modes, like.shape[1:-1], strict=True)):
            lowest, highest = -count if axis else 0, (size - 1) // 2
            band = range(max(lowest, -highest), min(count, highest + 1))
            if len(band) < weight.shape[axis]:
                weight = weight.narrow(axis, band.start - lowest, len(band))
            frequencies.append(band)
        basis = _cheaper_basis(like, frequencies)
        matrices = torch.view_as_complex(weight.flatten(0, -4).to(basis.wide).contiguous())
        return FourierMap(basis, matrices)

    def forward(self, field: Tensor) -> Tensor:
        return self.prepare(field)(field)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[-2]}, modes={self.modes}"


class FourierLayer(nn.Module):
    """M(Kv) + Wv + b, where M is the identity or a pointwise network of `pointwise_width`."""

    def __init__(self, channels: int, modes: Sequence[int], pointwise_width: int | None) -> None:
        super().__init__()
        self.spectral, self.local = SpectralConvolution(channels, modes), nn.Linear(channels, channels)
        self.pointwise: nn.Module = nn.Identity()
        if pointwise_width is not None:
            check_counts(pointwise_width=pointwise_width)
            self.pointwise = nn.Sequential(
                nn.Linear(channels, pointwise_width), nn.GELU(), nn.Linear(pointwise_width, channels)
            )

    def is_affine(self) -> bool:
        kinds = (self.spectral, SpectralConvolution), (self.local, nn.Linear), (self.pointwise, nn.Identity)
        return all(is_plain(module, kind) for module, kind in kinds)

    def prepare(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        spectral = (
            self.spectral.prepare(like) if is_plain(self.spectral, SpectralConvolution) else self.spectral
        )
        return lambda field: self.pointwise(spectral(field)) + self.local(field)

    def forward(self, field: Tensor) -> Tensor:
        return self.prepare(field)(field)


class Pointwise(nn.Linear):
    """A linear map of the channels of a (batch, channels, *grid) field. Its output has channels last
    in memory, as the Fourier layers need."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)
