"""Training terms that keep a learned map easy to solve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .checks import check_counts, check_number
from .problem import Map
from .products import pullback
from .result import SolverResult
from .state import Layout, State


def jacobian_regularization(f: Map, z: State, *, args: Sequence[Any] = (), samples: int = 1) -> Tensor:
    """An unbiased estimate of ‖J‖²_F over the state's size, for J = ∂f/∂z (Bai et al., 2021).

    Its gradient also passes through `z`; give `z.detach()` to hold the solution fixed.
    """
    check_counts(samples=samples)
    layout, differentiate = Layout(z, 0), torch.is_grad_enabled()
    with torch.enable_grad():
        # A copy, so that J leaves out any use of z that f makes through args or a closure.
        point = layout.pack(z).clone().requires_grad_()
        image = layout.pack(f(layout.unpack(point), *args))
        product = pullback(image, point, differentiate)
    return torch.stack([product(torch.randn_like(image)).square().mean() for _ in range(samples)]).mean()


def fixed_point_correction(
    result: SolverResult, loss: Callable[[State], Tensor], *, decay: float = 0.8
) -> Tensor:
    """`loss` of the solution, plus that of each state kept by `SolverConfig.indexing`, weighted by
    one more factor of `decay` for each place before the solution (Bai et al., 2022)."""
    check_number("decay", decay, 0, 1)
    states = reversed([*result.states, result.z])
    return torch.stack([decay**age * loss(state) for age, state in enumerate(states)]).sum(0)
