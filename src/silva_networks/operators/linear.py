"""Linear maps, prepared once for a forward pass and applied many times."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from ..solvers.gradients import pullback


class LinearMap(ABC):
    """Attributes:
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
        self.matrix, self._right = matrix, matrix.mT

    def __call__(self, z: Tensor) -> Tensor:
        return z @ self._right

    @property
    def T(self) -> Dense:
        return Dense(self._right)

    def affine(self, z: Tensor, offset: Tensor) -> Tensor:
        return torch.addmm(offset, z, self._right) if z.ndim == 2 else self(z) + offset


class FunctionMap(LinearMap):
    """A user's linear function of tensors shaped `like`, transposed by autograd if `transposable`."""

    trusted = False

    def __init__(self, function: Callable[[Tensor], Tensor], like: Tensor, transposable: bool) -> None:
        self._function = self._transpose = function
        self._like = like
        if transposable:
            with torch.enable_grad():
                point = torch.zeros_like(like, requires_grad=True)
                self._transpose = pullback(function(point), point)

    def __call__(self, z: Tensor) -> Tensor:
        return self._function(z)

    @property
    def T(self) -> FunctionMap:
        assert self._transpose is not self._function
        return FunctionMap(self._transpose, self._like, transposable=False)


@torch.no_grad()
def operator_norm(
    forward: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor], like: Tensor, steps: int = 12
) -> float:
    """The 2-norm of a map on tensors shaped `like`, from below, by power iteration."""
    # A private generator: the estimate repeats, and the user's random stream is left alone.
    vector = torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)
    tiny = torch.finfo(like.dtype).tiny
    for _ in range(steps):
        vector = transpose(forward(vector / vector.norm().clamp_min(tiny)))
    return float(vector.norm().sqrt())
