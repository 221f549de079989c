"""The SILVA point on a pixel grid: z = tanh(S(x) + L(z) + G(mean z))."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..operators.layer import initial_state
from ..solvers.checks import check_counts, check_shape
from ..solvers.config import SolverConfig, resolve_config
from ..solvers.problem import Problem
from ..solvers.solve import solve


class SILVAImageLayer(nn.Module):
    """An equilibrium at the image's own resolution. Each image is solved on its own.

    Args:
        source: S, a 1 × 1 convolution unless given.
        local: L, a 3 × 3 convolution unless given.
        global_term: G, which maps each image's (hidden_channels,) mean to the same shape. It is
            linear unless given.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        config: SolverConfig | None = None,
        *,
        source: nn.Module | None = None,
        local: nn.Module | None = None,
        global_term: nn.Module | None = None,
    ) -> None:
        super().__init__()
        check_counts(in_channels=in_channels, hidden_channels=hidden_channels)
        # A 3 × 3 kernel stretches by at most 3 times its norm as a matrix, so ‖L‖ + ‖G‖ ≤ 0.95.
        if local is None:
            local = nn.Conv2d(hidden_channels, hidden_channels, 3, padding=1, bias=False)
            nn.init.orthogonal_(local.weight, gain=0.25)
        if global_term is None:
            global_term = nn.Linear(hidden_channels, hidden_channels, bias=False)
            nn.init.orthogonal_(global_term.weight, gain=0.2)
        self.in_channels, self.hidden_channels = in_channels, hidden_channels
        self.source = nn.Conv2d(in_channels, hidden_channels, 1) if source is None else source
        self.local, self.global_term = local, global_term
        self.config = resolve_config(config)

    def transition(self, z: Tensor, injection: Tensor) -> Tensor:
        """One step, where `injection` is `source(x)`."""
        return torch.tanh(injection + self.local(z) + self.global_term(z.mean((2, 3)))[:, :, None, None])

    def forward(self, x: Tensor, z0: Tensor | None = None, return_result: bool = False) -> Any:
        """The equilibrium, (batch, hidden_channels, height, width), or its `SolverResult`."""
        check_shape("x", x, "batch", self.in_channels, "height", "width")
        injection = self.source(x)
        check_shape("source(x)", injection, len(x), self.hidden_channels, "height", "width")
        result = solve(Problem(self.transition, initial_state(z0, injection), (injection,), 1), self.config)
        return result if return_result else result.z
