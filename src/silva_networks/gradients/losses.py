"""Training terms that keep a learned map easy to solve."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..solvers.checks import check_counts, check_number
from ..solvers.problem import Map
from ..solvers.products import with_pullback
from ..solvers.result import SolverResult
from ..solvers.state import Layout, State


def jacobian_regularization(
    f: Map, z: State, *, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, samples: int = 1
) -> Tensor:
    """An unbiased estimate of ‖J‖²_F over the state's size, for J = ∂f/∂z (Bai et al., 2021).

    Args:
        f: The map, called once as `f(z, *args, **kwargs)`.
        z: Where to take the Jacobian. The gradient passes through it too, unless it is detached.
        args: Further arguments of `f`.
        kwargs: Its keyword arguments.
        samples: Random vectors to average over.

    Returns:
        A scalar to add to the loss.

    Examples:
        >>> jacobian_regularization(lambda z: 0.5 * z, torch.zeros(100_000)).round(decimals=2)
        tensor(0.2500)
    """
    check_counts(samples=samples)
    layout = Layout(z, 0)
    function = layout.on_rows(partial(f, **kwargs or {}), tuple(args))
    with sdpa_kernel(SDPBackend.MATH):  # The fused attention kernels have no second derivative.
        output, product = with_pullback(function, layout.pack(z))
    return torch.stack([product(torch.randn_like(output)).square().mean() for _ in range(samples)]).mean()


def fixed_point_correction(
    result: SolverResult, loss: Callable[[State], Tensor], *, decay: float = 0.8
) -> Tensor:
    """The loss of the solution, plus that of the states that were kept on the way (Bai et al., 2022).

    Args:
        result: From a solve with `SolverConfig.n_states` or `indexing`. A kept state that is the
            solution itself is not counted again.
        loss: Gives a state's loss.
        decay: Each state's weight over that of the next.

    Returns:
        The weighted sum, in which the solution has weight 1.

    Examples:
        >>> config = SolverConfig("picard", max_iter=2, n_states=2, on_failure="ignore")
        >>> with torch.no_grad():
        ...     result = solve_equilibrium(lambda z: 0.5 * z + 1, torch.zeros(()), config)
        >>> fixed_point_correction(result, lambda z: z, decay=0.5)  # 1.5 + 0.5 · 1
        tensor(2.)
    """
    check_number("decay", decay, 0, 1)
    states = [result.z, *(state for state in reversed(result.states) if state is not result.z)]
    return torch.stack([decay**age * loss(state) for age, state in enumerate(states)]).sum(0)
