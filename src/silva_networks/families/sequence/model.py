"""A causal transformer equilibrium: z = LayerNorm(block(x + γ·shift(z)))."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, overload

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import uncompiled
from ..._torch.modules import snapshot
from ...operators.gate import can_bypass, can_skip_steps, fingerprint
from ...operators.layer import initial_state
from ...operators.tokens import check_indices
from ...solvers.checks import check_counts, check_number, check_shape
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ...solvers.result import SolverResult
from ..base import EquilibriumModule
from ..outputs import EquilibriumOutput
from .fast import substituted_problem
from .layers import CausalBlock


@dataclass
class SILVASequenceOutput(EquilibriumOutput):
    """The result of `SILVASequenceDEQ`.

    Attributes:
        output: The readout of each token's state, (batch, length, outputs).
        state: The equilibrium, (batch, length, dim).
        solver_result: The solve's record.

    Examples:
        >>> SILVASequenceDEQ(8, heads=2)(torch.randn(2, 5, 8), return_result=True).state.shape
        torch.Size([2, 5, 8])
    """


class SILVASequenceDEQ(EquilibriumModule):
    """One transformer layer that reads its own output. Each sequence is solved on its own.

    A token's input is its embedding plus the state of the token before it. No state depends on
    itself, so there is one solution for any weights, and k plain steps settle the first k tokens.

    Args:
        dim: The width of a token's state.
        vocab_size: For tokens shaped (batch, length). The output is then their logits, unless
            `output_dim` says otherwise.
        input_dim: For features shaped (batch, length, input_dim). With neither they are `dim` wide.
        output_dim: The width of a linear readout. Without one, features give the state itself.
        heads: Attention heads, which must divide `dim`.
        dropout: On the outputs of the attention and the MLP, with one mask for a solve.
        local_window: The tokens that each attends to, itself included. Their states carry what
            came earlier.
        inner_dim: The MLP's width, 4 × `dim` unless given.
        state_scale: γ. The larger it is, the further information travels and the longer a solve takes.
        config: The solver's options.

    Raises:
        ValueError: A size is not positive, or both `vocab_size` and `input_dim` are given.

    Examples:
        >>> model = SILVASequenceDEQ(16, vocab_size=50, heads=2)
        >>> model(torch.randint(50, (2, 7))).shape
        torch.Size([2, 7, 50])
    """

    _is_unconstrained = True

    def __init__(
        self,
        dim: int,
        *,
        vocab_size: int | None = None,
        input_dim: int | None = None,
        output_dim: int | None = None,
        heads: int = 8,
        dropout: float = 0.0,
        local_window: int | None = None,
        inner_dim: int | None = None,
        state_scale: float = 0.5,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__(config)
        sizes = {"dim": dim, "vocab_size": vocab_size, "input_dim": input_dim, "output_dim": output_dim}
        check_counts(**{name: size for name, size in sizes.items() if size is not None})
        check_number("state_scale", state_scale)
        if vocab_size and input_dim:
            raise ValueError("Give vocab_size for tokens or input_dim for features; got both.")
        self.dim = dim
        self.vocab_size = vocab_size
        self.input_dim = input_dim
        self.source: nn.Module = nn.Linear(input_dim, dim) if input_dim else nn.Identity()
        if vocab_size:
            self.source = nn.Embedding(vocab_size, dim)
        self.block = CausalBlock(dim, heads, dropout, local_window, inner_dim)
        if not vocab_size:
            # With small inputs the norm would amplify the feedback. A large constant term prevents that.
            self.block.output.bias.data.copy_((-1) ** torch.arange(dim))
        self.norm = nn.LayerNorm(dim)
        output_dim = output_dim or vocab_size
        self.readout = nn.Linear(dim, output_dim) if output_dim else nn.Identity()
        self.state_scale = state_scale
        self._fingerprint = fingerprint(self.block, self.norm)

    def inject(self, x: Tensor) -> Tensor:
        """Embeds the input.

        Args:
            x: Tokens or features, as for `forward`.

        Returns:
            (batch, length, dim).
        """
        if self.vocab_size is None:
            check_shape("x", x, "batch", "length", self.input_dim or self.dim)
            if not x.is_floating_point():
                raise TypeError(
                    f"x must hold floating-point features; got {x.dtype}. Tokens need vocab_size."
                )
            return self.source(x)
        check_shape("x", x, "batch", "length")
        if x.is_floating_point():
            raise TypeError(f"x must hold integer tokens; got {x.dtype}. Features need input_dim.")
        check_indices("Tokens", x.long(), self.vocab_size)
        return self.source(x.long())

    def transition(self, z: Tensor, injection: Tensor) -> Tensor:
        """The map whose fixed point is the state: zₜ ← norm(block(xₜ + γzₜ₋₁)).

        Args:
            z: (batch, length, dim).
            injection: `inject(x)`.

        Returns:
            The next state.
        """
        earlier = F.pad(z, (0, 0, 1, 0))[:, :-1]
        return self.norm(self.block(injection.add(earlier, alpha=self.state_scale)))

    @overload
    def forward(
        self, x: Tensor, *, z0: Tensor | None = ..., return_result: Literal[False] = ...
    ) -> Tensor: ...
    @overload
    def forward(
        self, x: Tensor, *, z0: Tensor | None = ..., return_result: Literal[True]
    ) -> SILVASequenceOutput: ...
    def forward(
        self, x: Tensor, *, z0: Tensor | None = None, return_result: bool = False
    ) -> Tensor | SILVASequenceOutput:
        """Solves for each sequence's states, and reads them out.

        Args:
            x: Integer tokens of shape (batch, length), or features of shape (batch, length, input_dim).
            z0: The solve's start, (batch, length, dim).
            return_result: Whether to return the state and the solve's record too.

        Returns:
            (batch, length, outputs), or a `SILVASequenceOutput`.

        Raises:
            TypeError: `x` holds features where tokens are expected, or the reverse.
            ValueError: A shape is wrong, or a token is outside the vocabulary.
            ConvergenceError: The solve failed.
        """
        result = self._solve(self.inject(x), z0)
        output = self.readout(result.z)
        return SILVASequenceOutput(output, result.z, result) if return_result else output

    @uncompiled
    def _solve(self, injection: Tensor, z0: Tensor | None) -> SolverResult:
        if z0 is None and self._can_substitute(injection):
            return self.solve(substituted_problem(snapshot(self, "block", "norm"), injection))
        start = initial_state(z0, injection)
        return self.solve(Problem(self.transition, start, (injection,), batch_dims=1, cost="moderate"))

    def _can_substitute(self, injection: Tensor) -> bool:
        return (
            injection.is_cpu  # On an accelerator, kernels for each token cost more than steps on all.
            and injection.numel() > 0
            and can_skip_steps(self.config, injection)
            and can_bypass(self.transition, SILVASequenceDEQ.transition)
            and can_bypass((self.block, self.norm), self._fingerprint)
        )
