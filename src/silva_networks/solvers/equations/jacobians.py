"""Jacobians of a function on rows, and linear solves with their factored matrices."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Self

import torch
from torch import Tensor

from ..products import Product, pullback
from ..system import nan_if_refused
from .kkt import times

_SEED_ELEMENTS = 1 << 18  # Of one batched backward pass, whose memory grows with it.


def probes(count: int, like: Tensor) -> Tensor:
    """Repeatable random vectors, (count, 1, size), in which each entry has a mean square of 1."""
    return _probes(count, like.shape[-1]).to(like)


@lru_cache(maxsize=4)
def _probes(count: int, size: int) -> Tensor:
    draws = (
        torch.rand(
            count, 1, size, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
        )
        - 0.5
    )
    draws = draws + 0.25 * draws.sign()
    return draws / draws.square().mean(0).sqrt()


def nearby(z: Tensor, count: int) -> Tensor:
    """Points about a tenth beyond `z`, (count, samples, size), in which no entry is zero."""
    typical = z.abs().mean(1, True)
    return z + 0.1 * probes(count + 1, z)[:count].abs() * z.where(z != 0, typical.where(typical > 0, 1))


def ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """Each row's largest |top| / bottom, where 0 / 0 counts as 0 and NaN as infinity."""
    quotients = top.abs() / bottom.clamp_min(torch.finfo(top.dtype).tiny)
    return quotients.amax(1).nan_to_num_(torch.inf, torch.inf)


def reciprocal(values: Tensor) -> Tensor:
    """1 / values, and 1 where that is not finite."""
    return values.reciprocal().nan_to_num_(1.0, 1.0)


class Linearization:
    """A function's `value` at `z`, and products with its Jacobian J there."""

    def __init__(self, function: Product, z: Tensor) -> None:
        self.z = z
        self._input = z.detach().requires_grad_()
        with torch.enable_grad():
            self._output = function(self._input)
        self.value = self._output.detach()
        self.vjp = pullback(self._output, self._input)

    @staticmethod
    def at_trial(function: Product, z: Tensor) -> Linearization:
        """The value is NaN if the function refuses the point."""
        return Linearization(partial(nan_if_refused, function), z)

    @cached_property
    def jvp(self) -> Product:
        with torch.enable_grad():  # Jᵀw is linear in w, so its own pullback is J.
            cotangent = torch.zeros_like(self.value, requires_grad=True)
            return pullback(pullback(self._output, self._input, True)(cotangent), cotangent)

    @cached_property
    def matrix(self) -> Tensor:
        """Each sample's Jacobian, by one backward pass for each equation."""
        samples, size = self.z.shape
        seeds = torch.eye(size, dtype=self.z.dtype, device=self.z.device)[:, None].expand(-1, samples, -1)
        return self._vjps(seeds).transpose(0, 1).contiguous()

    def shared_matrix(self) -> Tensor:
        """One Jacobian for similar samples. Each sample gives other rows of it, which saves passes."""
        samples, size = self.z.shape
        passes = -(-size // samples)
        seeds = torch.eye(passes * samples, size, dtype=self.z.dtype, device=self.z.device)
        return self._vjps(seeds.view(passes, samples, size)).reshape(1, -1, size)[:, :size]

    def _vjps(self, seeds: Tensor) -> Tensor:
        if len(seeds) > 2:
            chunk = None if seeds.numel() <= _SEED_ELEMENTS else max(1, _SEED_ELEMENTS // self.z.numel())
            with suppress(RuntimeError):  # A hand-written backward may not run under vmap.
                return torch.vmap(self.vjp, chunk_size=chunk)(seeds)
        return torch.stack([self.vjp(seed) for seed in seeds])


class Jacobian(ABC):
    """What Newton's method needs of J. With `transposed()` the same serves the gradient."""

    is_direct = True  # Whether a solve is one fixed linear map, and about as cheap as a product.
    is_singular = False
    may_be_singular = False
    keeps_sums = True  # Whether the solves so far have left alone any sum that the equations conserve.
    singular: Tensor | bool = False  # For each row.
    _is_transposed = False
    _rows: Tensor  # With `_columns`, the factors that equilibrate J.
    _columns: Tensor

    def transposed(self) -> Self:
        other = copy.copy(self)
        other._is_transposed = not self._is_transposed
        return other

    def times(self, v: Tensor) -> Tensor:
        return self._times(v, self._is_transposed)

    def terms(self, magnitudes: Tensor) -> Tensor:
        """|J| · magnitudes: how large the terms of each equation are."""
        return self._terms(magnitudes, self._is_transposed)

    def scale(self, magnitudes: Tensor) -> Tensor:
        """How large each unknown must be to matter in the equations that it enters. That gives one near
        zero a size, which changes with its units and with no others."""
        if magnitudes.shape[1] == 1:
            return magnitudes
        weights = self.terms(magnitudes).clamp_min(torch.finfo(magnitudes.dtype).tiny).reciprocal()
        felt = self._terms(weights, not self._is_transposed).reciprocal().nan_to_num_(0.0, 0.0)
        return torch.maximum(magnitudes, felt)

    def largest_term(self, terms: Tensor) -> Tensor:
        """Each row's largest of `terms`, converted to the units of every equation."""
        units = self._columns if self._is_transposed else self._rows
        return (terms * units).amax(1, True) / units

    def largest_unknown(self, magnitudes: Tensor) -> Tensor:
        """Each row's largest of `magnitudes`, converted to the units of every unknown."""
        return (magnitudes / self._columns).amax(1, True) * self._columns

    def unreached(self, rhs: Tensor, left: Tensor) -> Tensor:
        """The part of `rhs` that a singular J cannot give, of which a solve has `left` about as much."""
        return left

    @abstractmethod
    def solve(self, rhs: Tensor, tol: float) -> Tensor:
        """J⁻¹ · rhs, with a relative residual of `tol` or less."""

    @abstractmethod
    def _times(self, v: Tensor, transposed: bool) -> Tensor: ...

    @abstractmethod
    def _terms(self, magnitudes: Tensor, transposed: bool) -> Tensor: ...


class DenseJacobian(Jacobian):
    """A matrix for each sample, or one for all, by its equilibrated LU factors.

    Attributes:
        singular: Which matrices are singular to rounding. They get a generalised inverse.
    """

    singular: Tensor

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix
        self._absolute = matrix.abs()
        if matrix.shape[1] == 1:
            self._rows = self._columns = matrix.new_ones(1, 1)
            self.singular = matrix[:, 0, 0] == 0
        else:
            self._rows, self._columns = equilibrate(self._absolute, 2)
            scaled = (matrix * self._rows[:, :, None]).mul_(self._columns[:, None])
            self._factors = torch.linalg.lu_factor_ex(scaled)[:2]
            self.singular = self._suspects()
            self._special = self.singular.nonzero()[:, 0]
            self.may_be_singular = len(self._special) > 0
            if self.may_be_singular:
                self._inverses, self.singular[self._special] = _generalized_inverse(matrix[self._special])
        self.is_singular = bool(self.singular.any())

    def solve(self, rhs: Tensor, tol: float = 0.0) -> Tensor:
        if rhs.shape[1] == 1:
            return (rhs / self._matrix[:, 0]).masked_fill_(self._matrix[:, 0] == 0, 0)
        before, after = (self._columns, self._rows) if self._is_transposed else (self._rows, self._columns)
        columns = (rhs * before).T[None] if len(self._matrix) == 1 else (rhs * before)[:, :, None]
        solution = torch.linalg.lu_solve(*self._factors, columns, adjoint=self._is_transposed)
        solution = solution.mT.reshape(rhs.shape) * after
        if len(self._special):
            inverses = self._inverses.mT if self._is_transposed else self._inverses
            rows = slice(None) if len(self._matrix) == 1 else self._special
            solution[rows] = times(inverses, rhs[rows])
        return solution

    def _suspects(self) -> Tensor:
        """The matrices that magnify random vectors as much as a singular one would. Pivots can hide that."""
        size = self._matrix.shape[1]
        vectors = probes(2, self._rows).permute(1, 2, 0).expand(len(self._matrix), -1, -1)
        growth = torch.linalg.lu_solve(*self._factors, vectors).abs().amax((1, 2))
        limit = 1 / (
            10 * size**0.5 * rank_tolerance(self._rows, self._columns, torch.finfo(growth.dtype).eps)
        )
        return ~(growth < limit) & self._absolute.sum((1, 2)).isfinite()

    def _times(self, v: Tensor, transposed: bool) -> Tensor:
        return times(self._matrix.mT if transposed else self._matrix, v)

    def _terms(self, magnitudes: Tensor, transposed: bool) -> Tensor:
        return times(self._absolute.mT if transposed else self._absolute, magnitudes)


def equilibrate(absolute: Tensor, sweeps: int) -> tuple[Tensor, Tensor]:
    """Factors for the rows and the columns that make each sum to about 1."""
    columns = torch.ones_like(absolute[:, 0])
    for _ in range(sweeps):
        rows = reciprocal(times(absolute, columns))
        columns = reciprocal(times(absolute.mT, rows))
    return rows, columns


def rank_tolerance(rows: Tensor, columns: Tensor, eps: float) -> Tensor:
    """Singular values of the equilibrated matrix below this are rounding. A small J is often a difference,
    as that of f(z) − z, and then carries the rounding of numbers near 1."""
    return 4 * eps * (rows * columns).amin(1).clamp(1, 250)


def _generalized_inverse(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """An inverse whose steps keep whatever the equations conserve, and whether the matrix is singular."""
    rows, columns = equilibrate(matrix.abs(), 50)
    left, values, right = torch.linalg.svd(matrix * rows[:, :, None] * columns[:, None])
    is_null = values <= rank_tolerance(rows, columns, torch.finfo(matrix.dtype).eps)[:, None]
    left = left * rows[:, :, None]
    right = right.mT * columns[:, :, None]
    inverse = right * values.reciprocal().masked_fill(is_null, 0)[:, None] @ left.mT
    left, right = (
        torch.nn.functional.normalize(part * is_null[:, None], dim=1, eps=1e-30) for part in (left, right)
    )
    # Moving along the null vectors restores each conserved sum, unless they all leave it unchanged.
    overlap = torch.linalg.pinv(left.mT @ right, atol=torch.finfo(matrix.dtype).eps ** 0.5)
    return inverse - right @ (overlap @ (left.mT @ inverse)), is_null.any(1)


class PiecewiseJacobian(Jacobian):
    """Jacobians of some rows each. A later piece takes the place of an earlier one."""

    def __init__(self, pieces: list[tuple[Tensor, Jacobian]]) -> None:
        self._pieces = pieces
        self.is_direct = all(jacobian.is_direct for _, jacobian in pieces)
        self.is_singular = any(jacobian.is_singular for _, jacobian in pieces)

    def _gather(self, v: Tensor, transposed: bool, operation: Callable[[Jacobian, Tensor], Tensor]) -> Tensor:
        result = torch.zeros_like(v)
        for rows, jacobian in self._pieces:
            result[rows] = operation(jacobian.transposed() if transposed else jacobian, v[rows])
        return result

    def solve(self, rhs: Tensor, tol: float) -> Tensor:
        return self._gather(rhs, self._is_transposed, lambda jacobian, v: jacobian.solve(v, tol))

    def largest_term(self, terms: Tensor) -> Tensor:
        return self._gather(terms, self._is_transposed, Jacobian.largest_term)

    def _times(self, v: Tensor, transposed: bool) -> Tensor:
        return self._gather(v, transposed, Jacobian.times)

    def _terms(self, magnitudes: Tensor, transposed: bool) -> Tensor:
        return self._gather(magnitudes, transposed, Jacobian.terms)
