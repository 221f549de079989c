"""Spectral convolutions of fields shaped (batch, *grid, channels), in any number of dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..solvers.checks import check_counts
from .layer import is_plain
from .linear import LinearMap

# Multiply-adds a grid point and axis beyond which an FFT beats computing only the retained modes.
_FFT_BREAK_EVEN = 72


class FourierBasis:
    """The Fourier coefficients of a real field at the given frequencies, by FFT.

    Coefficients are complex and shaped (modes, batch, channels). The last axis has no negative
    frequencies: each of its positive ones stands for its conjugate too.
    """

    def __init__(self, like: Tensor, frequencies: Sequence[range]) -> None:
        self.grid, self.dtype = like.shape[1:-1], like.dtype
        self.wide = torch.promote_types(like.dtype, torch.float32)
        self.counts = [len(band) for band in frequencies]
        self.bands = [torch.arange(band.start, band.stop, device=like.device) for band in frequencies]

    def analyse(self, field: Tensor) -> Tensor:
        values = torch.fft.rfft(field.to(self.wide), dim=-2, norm="forward")[..., : self.counts[-1], :]
        for axis, band in enumerate(self.bands[:-1], 1):
            values = torch.fft.fft(values, dim=axis, norm="forward")
            values = values.index_select(axis, band % self.grid[axis - 1])
        return values.flatten(1, -2).transpose(0, 1)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        values = coefficients.transpose(0, 1).unflatten(1, self.counts)
        for axis, band in enumerate(self.bands[:-1], 1):
            size = self.grid[axis - 1]
            full = values.new_zeros(*values.shape[:axis], size, *values.shape[axis + 1 :])
            values = torch.fft.ifft(full.index_copy(axis, band % size, values), dim=axis, norm="forward")
        # Backends disagree on what an imaginary zero mode means, so they are never shown one.
        values = torch.cat((values[..., :1, :].real, values[..., 1:, :]), -2)
        return torch.fft.irfft(values, self.grid[-1], dim=-2, norm="forward").to(self.dtype)


class MatrixBasis(FourierBasis):
    """The same by one real matrix product an axis, which never computes a discarded mode.

    Axes are taken from the last to the first. Each product leaves the real and imaginary parts
    just behind the next axis, so that no transposition is needed in between.
    """

    def __init__(self, like: Tensor, frequencies: Sequence[range]) -> None:
        super().__init__(like, frequencies)
        self._down, self._up = list[Tensor](), list[Tensor]()
        for band, size in zip(self.bands[::-1], self.grid[::-1], strict=True):
            turns = band[:, None] * torch.arange(size, device=like.device) % size
            angle = turns.to(self.wide) * (2 * math.pi / size)
            cos, sin = angle.cos(), angle.sin()
            matrix = inverse = torch.cat((cos, -sin))
            if self._down:
                matrix = inverse = torch.stack((matrix, torch.cat((sin, cos))), -1).flatten(1)
            else:
                inverse = matrix * (1 + band.sign()).repeat(2)[:, None]
            self._down.append((matrix / size).to(self.dtype))
            self._up.insert(0, inverse.T.to(self.dtype).contiguous())

    def analyse(self, field: Tensor) -> Tensor:
        values, width = field, field.shape[-1]
        for matrix in self._down:
            values, width = _left_multiply(matrix, values, width), width * len(matrix) // 2
        parts = values.view(len(field), 2, math.prod(self.counts), field.shape[-1]).to(self.wide)
        return torch.complex(*parts.unbind(1)).transpose(0, 1)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        modes, batch, channels = coefficients.shape
        values, width = torch.view_as_real(coefficients).permute(1, 3, 0, 2).to(self.dtype), modes * channels
        for matrix in self._up:
            width //= matrix.shape[1] // 2
            values = _left_multiply(matrix, values, width)
        return values.view(batch, *self.grid, channels)


def _left_multiply(matrix: Tensor, values: Tensor, width: int) -> Tensor:
    blocks = values.reshape(-1, matrix.shape[1], width)
    return torch.bmm(matrix.expand(len(blocks), -1, -1), blocks)


def _cheaper_basis(like: Tensor, frequencies: Sequence[range]) -> FourierBasis:
    cost, share = 0.0, 1.0
    for band, size in zip(frequencies[::-1], like.shape[1:-1][::-1], strict=True):
        cost += (4 if cost else 2) * len(band) * share
        share *= len(band) / size
    by_fft = cost > _FFT_BREAK_EVEN * len(frequencies) and like.numel() > 0
    return (FourierBasis if by_fft else MatrixBasis)(like, frequencies)


class FourierMap(LinearMap):
    """v ↦ scale·𝔉⁻¹(R 𝔉v), with a channel matrix R for each mode, plus v·local if that is given."""

    def __init__(self, basis: FourierBasis, weight: Tensor, scale: float, local: Tensor | None) -> None:
        self.basis, self.weight, self.scale, self.local = basis, weight, scale, local

    def __call__(self, z: Tensor) -> Tensor:
        field = self.basis.synthesise(torch.bmm(self.basis.analyse(z), self.weight))
        if self.local is None:
            return field if self.scale == 1 else field * self.scale
        rows = field.reshape(-1, z.shape[-1])
        # Autograd is slow with a view that is changed in place, and autocast ignores such calls.
        plain = not torch.is_grad_enabled() and rows.dtype == z.dtype
        add = rows.addmm_ if plain else rows.addmm
        return add(z.reshape(rows.shape), self.local, beta=self.scale).view(z.shape)

    @property
    def T(self) -> FourierMap:
        local = None if self.local is None else self.local.T
        return FourierMap(self.basis, self.weight.mH.contiguous(), self.scale, local)

    def affine(self, z: Tensor, offset: Tensor) -> Tensor:
        return super().affine(z, offset) if torch.is_grad_enabled() else self(z).add_(offset)


class SpectralConvolution(nn.Module):
    """The weights of a `FourierMap`, shaped (*frequencies, in, out, real and imaginary).

    Frequencies run from −m to m − 1 along each axis, and from 0 to m − 1 along the last.
    """

    def __init__(self, channels: int, modes: Sequence[int]) -> None:
        super().__init__()
        self.modes = tuple(modes)
        shape = (*(2 * count for count in modes[:-1]), modes[-1], channels, channels, 2)
        self.weight = nn.Parameter(torch.randn(shape) / channels**2)

    def prepare(self, like: Tensor, scale: float = 1.0, local: Tensor | None = None) -> FourierMap:
        """The map on `like`'s grid. It keeps the frequencies under Nyquist's, whose sign is lost."""
        weight, frequencies = self.weight, []
        for axis, (count, size) in enumerate(zip(self.modes, like.shape[1:-1], strict=True)):
            lowest, highest = -count if axis < len(self.modes) - 1 else 0, (size - 1) // 2
            band = range(max(lowest, -highest), min(count, highest + 1))
            if len(band) < weight.shape[axis]:
                weight = weight.narrow(axis, band.start - lowest, len(band))
            frequencies.append(band)
        basis = _cheaper_basis(like, frequencies)
        matrices = torch.view_as_complex(weight.flatten(0, -4).to(basis.wide).contiguous())
        return FourierMap(basis, matrices, scale, local)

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

    def affine(self, like: Tensor, scale: float) -> tuple[FourierMap, Tensor]:
        """`scale` times a layer that `is_affine`, as one linear map and a bias."""
        local, bias = (scale * self.local.weight.T).to(like.dtype), (scale * self.local.bias).to(like.dtype)
        return self.spectral.prepare(like, scale, local), bias

    def prepare(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        spectral = (
            self.spectral.prepare(like) if is_plain(self.spectral, SpectralConvolution) else self.spectral
        )
        return lambda field: self.pointwise(spectral(field)) + self.local(field)

    def forward(self, field: Tensor) -> Tensor:
        return self.prepare(field)(field)
