"""Linear maps, prepared once for a forward pass and applied many times."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._torch.kernels import product
from .._torch.modes import full_precision, is_exporting, is_transformed, largest
from .._torch.modules import version
from ..solvers.buffers import is_large, large_empty
from ..solvers.products import pullback

_KEPT_NOISE = 1 << 14
_INVERSE_BLOCK = 96
_SCHULZ_STEPS = 36  # Enough for a Frobenius norm 10,000 times the least singular value.


class LinearMap(ABC):
    """A linear map K and its transpose.

    Attributes:
        trusted: Whether it is the library's own, with no side effects and for any batch size.
    """

    trusted = True

    @abstractmethod
    def __call__(self, z: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def T(self) -> LinearMap:
        """The transpose. It is first asked for during backward, so it must not read a module."""

    def affine(self, z: Tensor, offset: Tensor) -> Tensor:
        """K z + offset, as a new tensor that the caller may overwrite."""
        return self(z) + offset


class Dense(LinearMap):
    """A matrix applied along the last axis, as by `nn.Linear`."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix
        self._right = matrix.mT
        # Backward uses the matrix without autograd, which would otherwise notice a change to it.
        self._seen_version = version(matrix) if matrix.requires_grad and not is_transformed() else None

    def __call__(self, z: Tensor) -> Tensor:
        if is_large(z) and z.dtype == self._right.dtype:
            return torch.mm(z, self._right, out=large_empty(len(z), len(self.matrix)))
        return product(z, self._right)

    @property
    def T(self) -> Dense:
        if self._seen_version is not None and self._seen_version != version(self.matrix):
            raise RuntimeError(
                "A weight was modified by an inplace operation between the forward and backward passes. "
                "Call backward before the optimiser's step."
            )
        return Dense(self._right)

    def affine(self, z: Tensor, offset: Tensor) -> Tensor:
        if is_large(z) and z.dtype == self._right.dtype == offset.dtype:
            return self(z).add_(offset)
        return product(z, self._right, offset)


class Sum(LinearMap):
    """The sum of linear maps."""

    def __init__(self, *terms: LinearMap) -> None:
        self.terms = terms
        self.trusted = all(term.trusted for term in terms)

    def __call__(self, z: Tensor) -> Tensor:
        return Sum(*self.terms[1:]).affine(z, self.terms[0](z))

    def affine(self, z: Tensor, offset: Tensor) -> Tensor:
        for term in self.terms:
            offset = term.affine(z, offset)
        return offset

    @property
    def T(self) -> Sum:
        return Sum(*(term.T for term in self.terms))


class FunctionMap(LinearMap):
    """A user's linear function of tensors shaped `like`, transposed by autograd if `transposable`."""

    trusted = False

    def __init__(self, function: Callable[[Tensor], Tensor], like: Tensor, transposable: bool) -> None:
        self._function = self._transpose = function
        self._like = like
        if transposable and is_transformed():
            self._transpose = lambda v: torch.func.vjp(function, torch.zeros_like(like))[1](v)[0]
        elif transposable:
            with torch.inference_mode(False), torch.enable_grad():
                point = torch.zeros_like(like, requires_grad=True)
                self._transpose = pullback(function(point), point)

    def __call__(self, z: Tensor) -> Tensor:
        return self._function(z)

    @property
    def T(self) -> FunctionMap:
        assert self._transpose is not self._function
        return FunctionMap(self._transpose, self._like, transposable=False)


def probe(like: Tensor) -> Tensor:
    """A unit vector shaped `like` that is always the same, and leaves the user's random stream alone."""
    values = _noise(like.numel()) if like.numel() <= _KEPT_NOISE else _noise.__wrapped__(like.numel())
    return torch.tensor(values, dtype=like.dtype, device=like.device).view(like.shape)


@lru_cache(16)
def _noise(size: int) -> NDArray[np.float32]:
    values = np.random.default_rng(0).standard_normal(size, np.float32)
    return values / np.linalg.norm(values)


@torch.no_grad()
def operator_gain(forward: Callable[[Tensor], Tensor], like: Tensor) -> float:
    """The factor by which a map stretches a random tensor shaped `like`."""
    return largest(forward(probe(like)).norm())


@torch.no_grad()
def operator_norm(
    forward: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor], like: Tensor, steps: int = 12
) -> float:
    """The 2-norm of a map on tensors shaped `like`, from below, by power iteration."""
    vector = probe(like)
    tiny = torch.finfo(like.dtype).tiny
    for _ in range(steps):
        vector = transpose(forward(vector / vector.norm().clamp_min(tiny)))
    return largest(vector.norm()) ** 0.5


def add_identity_(matrix: Tensor, times: float) -> Tensor:
    """matrix + times·I, which may overwrite `matrix`."""
    if is_exporting():  # ONNX cannot write to a diagonal.
        return matrix + times * torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    if times:
        matrix.diagonal().add_(times)
    return matrix


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def spectral_norm(matrix: Tensor) -> Tensor:
    """The 2-norm, exact and differentiable."""
    if not is_exporting() and not math.isfinite(largest(matrix.detach().sum())):
        raise ValueError("The recurrent weights must be finite; got NaN or infinity. Training has diverged.")
    return with_cpu_fallback(torch.linalg.svdvals, at_least_float32(matrix))[0]


def with_cpu_fallback(function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    """`function(matrix)`, for the decompositions that Apple's MPS lacks: there it runs on the CPU."""
    return function(matrix.cpu()).to(matrix.device) if matrix.is_mps else function(matrix)


def inverse(matrix: Tensor) -> Tensor:
    """The inverse of a matrix that is known to have one, so that no check need wait for the device."""
    if len(matrix) > _INVERSE_BLOCK and matrix.is_cpu and not (is_transformed() or torch.is_grad_enabled()):
        with full_precision(matrix.device):
            estimate = _inverse_by_blocks(matrix)
            x = probe(matrix[0])
            if (matrix @ (estimate @ x) - x).norm() <= 64 * torch.finfo(matrix.dtype).eps:
                return estimate
    if not (is_exporting() and torch.onnx.is_in_onnx_export()):
        return torch.linalg.inv_ex(matrix)[0]
    estimate = matrix.T / matrix.square().sum()  # ONNX has no inverse, so use Newton-Schulz steps.
    for _ in range(_SCHULZ_STEPS):
        estimate = 2 * estimate - estimate @ (matrix @ estimate)
    return estimate


def _inverse_by_blocks(matrix: Tensor) -> Tensor:
    """Through Schur complements, whose products outrun LAPACK's triangular solves on a CPU. It does not
    pivot between blocks, so the result must be checked."""
    if len(matrix) <= _INVERSE_BLOCK:
        return torch.linalg.inv_ex(matrix)[0]
    (a, b), (c, d) = (half.chunk(2, 1) for half in matrix.chunk(2))
    a_inverse = _inverse_by_blocks(a)
    right = a_inverse @ b
    corner = _inverse_by_blocks(torch.addmm(d, c, right, alpha=-1))
    below = (corner @ (c @ a_inverse)).neg_()
    top = torch.cat((torch.addmm(a_inverse, right, below, alpha=-1), (right @ corner).neg_()), 1)
    return torch.cat((top, torch.cat((below, corner), 1)))
