"""The form that most families share: z = σ(K z + b)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._torch import kernels
from .._torch.modes import is_exporting, largest
from ..solvers.buffers import is_large, large_empty
from ..solvers.checks import check_shape
from ..solvers.problem import Problem
from .gate import is_unmodified, runs_as_written
from .linear import LinearMap

Activation = Callable[[Tensor], Tensor]
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def identity(values: Tensor) -> Tensor:
    return values


def nonnegative(values: Tensor) -> Tensor:
    """The positive part. Unlike ReLU's or `clamp`'s, its gradient can lift a value off zero."""
    return values.masked_fill(values < 0, 0)


@dataclass(frozen=True)
class Elementwise:
    """An activation that the library knows.

    Attributes:
        apply_: The activation, which may overwrite its input.
        slope: Its derivative, as a function of its output. None for the identity.
    """

    apply_: Activation
    slope: Activation | None

    def __call__(self, values: Tensor) -> Tensor:
        return kernels.tanh(values) if self.apply_ is kernels.tanh_ else self.apply_(values.clone())


RELU = Elementwise(torch.relu_, torch.sign)
_TANH = Elementwise(kernels.tanh_, lambda y: torch.addcmul(y.new_ones(()), y, y, value=-1))
_SIGMOID = Elementwise(torch.sigmoid_, lambda y: y - y * y)
_KNOWN: dict[object, Elementwise] = {
    **dict.fromkeys((torch.relu, F.relu, nn.ReLU), RELU),
    **dict.fromkeys((torch.tanh, F.tanh, nn.Tanh), _TANH),
    **dict.fromkeys((torch.sigmoid, F.sigmoid, nn.Sigmoid), _SIGMOID),
    **dict.fromkeys((F.softsign, nn.Softsign), Elementwise(F.softsign, lambda y: (1 - y.abs()) ** 2)),
    **dict.fromkeys((F.relu6, nn.ReLU6), Elementwise(F.relu6, lambda y: (y * (6 - y)).sign())),
    **dict.fromkeys((identity, nn.Identity), Elementwise(identity, None)),
}


def known_activation(activation: Activation) -> Elementwise | None:
    """The library's form of `activation`, unless it is another function or a modified module."""
    if isinstance(activation, Elementwise):
        return activation
    if isinstance(activation, nn.Module) and not is_unmodified(activation, type(activation)):
        return None
    key = type(activation) if isinstance(activation, nn.Module) else activation
    return next((known for other, known in _KNOWN.items() if other is key), None)


@torch.no_grad()
def has_unit_slopes(activation: Activation, like: Tensor, *, elementwise: bool = True) -> bool:
    """Whether a certificate may take `activation` to have slopes from 0 to 1.

    One that the library does not know is tried on a grid, which catches GELU, SiLU and a PReLU that
    has learnt a slope out of range. Between the grid's points it is taken at its word.

    Args:
        like: One row of the state.
        elementwise: False for a proximal map, which need only be firmly nonexpansive on whole rows.
    """
    if known_activation(activation):
        return True
    if is_exporting() or not runs_as_written(activation):
        return False
    grid = torch.linspace(-4, 4, 129, device=like.device).sinh().to(like.dtype)
    points = grid[:, None].repeat(1, len(like))
    run = points.diff(dim=0)
    slopes = activation(points).diff(dim=0) / run
    excess = slopes * (slopes - 1)
    return largest(excess if elementwise else excess.mean(1)) <= max(1e-3, 32 * torch.finfo(like.dtype).eps)


def check_inputs(source: object, inputs: Tensor) -> None:
    """`inputs` must fit `source`, if that is a layer whose needs are known."""
    if isinstance(source, nn.Linear):
        check_shape("inputs", inputs, "...", source.in_features)
    elif isinstance(source, CONVOLUTIONS):
        space = ("depth", "height", "width")[-len(source.kernel_size) :]
        check_shape("inputs", inputs, "batch", source.in_channels, *space)


def pointwise(in_dim: int, out_dim: int, space_axes: int) -> nn.Module:
    """A linear layer on the features of vectors, or on the channels of fields with these axes."""
    if space_axes == 0:
        return nn.Linear(in_dim, out_dim)
    return CONVOLUTIONS[space_axes - 1](in_dim, out_dim, 1)


def initial_state(z0: Tensor | None, like: Tensor) -> Tensor:
    """The caller's `z0` with the dtype and device of `like`, or zeros."""
    if z0 is None:
        return torch.zeros_like(like)
    if not isinstance(z0, Tensor) or z0.shape != like.shape:
        got = tuple(z0.shape) if isinstance(z0, Tensor) else type(z0).__name__
        raise ValueError(f"z0 must have the state's shape, {tuple(like.shape)}; got {got}.")
    return z0.to(like)


def _times(slope: Tensor, v: Tensor) -> Tensor:
    return torch.mul(slope, v, out=large_empty(*v.shape)) if is_large(v) else slope * v


def layer_problem(
    weight: LinearMap, activation: Activation, offset: Tensor, z0: Tensor | None, batch_dims: int
) -> Problem:
    """States z = activation(weight(z) + offset).

    For a known activation the backward product Kᵀ(σ′ ⊙ v) is written out. It then needs no autograd,
    and finished samples can leave the backward solve too.
    """
    known = known_activation(activation)
    activate = known.apply_ if known else activation
    problem = Problem(
        lambda z, b: activate(weight.affine(z, b)),
        initial_state(z0, offset),
        (offset,),
        batch_dims,
        linear=(lambda z, b: weight(z)) if known and known.slope is None else None,
        trusted=weight.trusted and known is not None,
    )
    if known is None or not weight.trusted:
        return problem

    def adjoint(backward: Problem, fz: Tensor) -> Problem:
        transposed = weight.T
        g = backward.start
        if known.slope is None:
            return replace(backward, map=transposed.affine, args=(g,), linear=lambda v, g: transposed(v))
        return replace(
            backward,
            map=lambda v, g, slope: transposed.affine(_times(slope, v), g),
            args=(g, known.slope(fz)),
            linear=lambda v, g, slope: transposed(slope * v),
        )

    return replace(problem, adjoint=adjoint)
