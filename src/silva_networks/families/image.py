"""The SILVA point on a pixel grid: z = tanh(S(x) + L(z) + G(mean z))."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from .._torch.modes import uncompiled
from .._torch.modules import snapshot
from ..operators.channels import channels_last, with_channels_first
from ..operators.convolution import Convolution
from ..operators.gate import can_bypass, fingerprint
from ..operators.layer import initial_state, layer_problem
from ..operators.linear import LinearMap
from ..solvers.checks import check_counts, check_shape
from ..solvers.config import SolverConfig
from ..solvers.problem import Problem
from ..solvers.result import SolverResult
from .base import EquilibriumModule


class _Interaction(LinearMap):
    """L(z) + G(mean z), with channels last."""

    def __init__(self, local: Convolution, global_term: Tensor) -> None:
        self.local = local
        self.global_term = global_term

    def __call__(self, z: Tensor) -> Tensor:
        return self.affine(z, None)

    def affine(self, z: Tensor, offset: Tensor | None) -> Tensor:
        total = self.local(z.movedim(-1, 1)).add_((z.mean((1, 2)) @ self.global_term.T)[:, :, None, None])
        return (total if offset is None else total.add_(offset.movedim(-1, 1))).movedim(1, -1)

    @property
    def T(self) -> _Interaction:
        return _Interaction(self.local.T, self.global_term.T)


class SILVAImageLayer(EquilibriumModule):
    """z = tanh(S(x) + L(z) + G(mean z)), at the image's own resolution. Each image is solved on its own.

    Args:
        in_channels: Channels of x.
        hidden_channels: Channels of the state z.
        config: How to solve, and how to differentiate.
        source: S, a 1 × 1 convolution unless given.
        local: L, a 3 × 3 convolution unless given.
        global_term: G, which maps each image's (hidden_channels,) mean to the same shape. It is
            linear unless given.

    Raises:
        ValueError: A size is not positive.

    Examples:
        >>> SILVAImageLayer(3, 8)(torch.randn(2, 3, 6, 5)).shape
        torch.Size([2, 8, 6, 5])
    """

    _is_unconstrained = True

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
        super().__init__(config)
        check_counts(in_channels=in_channels, hidden_channels=hidden_channels)
        given = local is not None or global_term is not None
        # A 3 × 3 kernel stretches by at most 3 times its norm as a matrix, so ‖L‖ + ‖G‖ ≤ 0.95.
        if local is None:
            local = nn.Conv2d(hidden_channels, hidden_channels, 3, padding=1, bias=False)
            nn.init.orthogonal_(local.weight, gain=0.25)
        if global_term is None:
            global_term = nn.Linear(hidden_channels, hidden_channels, bias=False)
            nn.init.orthogonal_(global_term.weight, gain=0.2)
        self.in_channels = in_channels
        self.hidden_channels = hidden_channels
        self.source = nn.Conv2d(in_channels, hidden_channels, 1) if source is None else source
        self.local: Any = local
        self.global_term: Any = global_term
        self._fingerprint = None if given else fingerprint(local, global_term)

    def transition(self, z: Tensor, injection: Tensor) -> Tensor:
        """The map whose fixed point is the state, where `injection` is `source(x)`."""
        return torch.tanh(injection + self.local(z) + self.global_term(z.mean((2, 3)))[:, :, None, None])

    @overload
    def forward(
        self, x: Tensor, z0: Tensor | None = None, return_result: Literal[False] = False
    ) -> Tensor: ...

    @overload
    def forward(
        self, x: Tensor, z0: Tensor | None = None, *, return_result: Literal[True]
    ) -> SolverResult: ...

    @overload
    def forward(
        self, x: Tensor, z0: Tensor | None = None, return_result: bool = False
    ) -> Tensor | SolverResult: ...

    def forward(
        self, x: Tensor, z0: Tensor | None = None, return_result: bool = False
    ) -> Tensor | SolverResult:
        """Solves for the equilibrium of each image.

        Args:
            x: Shaped (batch, in_channels, height, width).
            z0: Where to start, shaped like the state.
            return_result: Whether to return the record of the solve too.

        Returns:
            The state, shaped (batch, hidden_channels, height, width), or with `return_result` its
            `SolverResult`.

        Raises:
            ValueError: A shape is wrong.
            ConvergenceError: The solve failed. The backward pass raises it likewise.
        """
        check_shape("x", x, "batch", self.in_channels, "height", "width")
        injection = self.source(x)
        check_shape("source(x)", injection, x.shape[0], self.hidden_channels, "height", "width")
        result = self._solve(injection, z0)
        return result if return_result else result.z

    @uncompiled
    def _solve(self, injection: Tensor, z0: Tensor | None) -> SolverResult:
        own = can_bypass(self.transition, SILVAImageLayer.transition)
        if not (own and can_bypass((self.local, self.global_term), self._fingerprint)):
            return self.solve(Problem(self.transition, initial_state(z0, injection), (injection,), 1))
        start = None if z0 is None else channels_last(initial_state(z0, injection))
        now = snapshot(self, "local", "global_term")
        interaction = _Interaction(Convolution(now.local.weight), now.global_term.weight)
        problem = layer_problem(interaction, torch.tanh, channels_last(injection), start, 1)
        return with_channels_first(self.solve(problem))
