"""A causal transformer equilibrium: z = LayerNorm(block(x + γ·shift(z)))."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import uncompiled
from ...operators.layer import initial_state
from ...operators.stock import (
    has_own_transition,
    is_plain_arithmetic,
    is_stock,
    leaves_steps_free,
    outline,
    snapshot,
)
from ...operators.tokens import check_indices
from ...solvers.checks import check_counts, check_number, check_shape
from ...solvers.config import SolverConfig, resolve_config
from ...solvers.problem import Problem
from ...solvers.result import SolverResult
from ...solvers.solve import solve
from ..outputs import EquilibriumOutput
from .fast import Substitution
from .layers import CausalBlock


@dataclass
class SILVASequenceOutput(EquilibriumOutput):
    """`output` and `state` have a row for each token."""


class SILVASequenceDEQ(nn.Module):
    """One transformer layer that reads its own output. Each sequence is solved on its own.

    A token's input is its embedding plus the state of the token before it. No state depends on
    itself, so there is one solution for any weights, and k plain steps settle the first k tokens.

    Args:
        vocab_size: For tokens shaped (batch, length). The output is then their logits, unless
            `output_dim` says otherwise.
        input_dim: For features shaped (batch, length, input_dim). With neither they are `dim` wide.
        output_dim: The width of a linear readout. Without one, features give the state itself.
        local_window: The tokens that each attends to, itself included. Their states carry what
            came earlier.
        inner_dim: The MLP's width, 4 × `dim` unless given.
        state_scale: γ. The larger it is, the further information travels and the longer a solve takes.
    """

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
        super().__init__()
        sizes = {"dim": dim, "vocab_size": vocab_size, "input_dim": input_dim, "output_dim": output_dim}
        check_counts(**{name: size for name, size in sizes.items() if size is not None})
        check_number("state_scale", state_scale)
        if vocab_size and input_dim:
            raise ValueError("Give vocab_size for tokens or input_dim for features; got both.")
        self.dim, self.vocab_size, self.input_dim = dim, vocab_size, input_dim
        self.source: nn.Module = nn.Linear(input_dim, dim) if input_dim else nn.Identity()
        if vocab_size:
            self.source = nn.Embedding(vocab_size, dim)
        self.block = CausalBlock(dim, heads, dropout, local_window, inner_dim)
        if not vocab_size:
            # The norm would magnify the state's own echo over faint features; a constant drowns it.
            self.block.output.bias.data.copy_((-1) ** torch.arange(dim))
        self.norm = nn.LayerNorm(dim)
        output_dim = output_dim or vocab_size
        self.readout = nn.Linear(dim, output_dim) if output_dim else nn.Identity()
        self.state_scale = state_scale
        self.config = resolve_config(config)
        self._built = outline(self.block, self.norm)

    def inject(self, x: Tensor) -> Tensor:
        """The input's embedding, shaped like the state."""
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
        """One step, where `injection` is `inject(x)`."""
        earlier = F.pad(z, (0, 0, 1, 0))[:, :-1]
        return self.norm(self.block(injection.add(earlier, alpha=self.state_scale)))

    def forward(self, x: Tensor, *, z0: Tensor | None = None, return_result: bool = False) -> Any:
        result = self._solve(self.inject(x), z0)
        output = self.readout(result.z)
        return SILVASequenceOutput(output, result.z, result) if return_result else output

    @uncompiled
    def _solve(self, injection: Tensor, z0: Tensor | None) -> SolverResult:
        if z0 is None and leaves_steps_free(self.config) and self._can_substitute(injection):
            return solve(snapshot(self, "block", "norm")._substituted(injection), self.config)
        start = initial_state(z0, injection)
        return solve(Problem(self.transition, start, (injection,), 1, cost="moderate"), self.config)

    def _can_substitute(self, injection: Tensor) -> bool:
        stock = has_own_transition(self, SILVASequenceDEQ) and is_stock(self._built, self.block, self.norm)
        # On an accelerator a kernel for each token would cost more than steps over them all.
        return stock and injection.is_cpu and injection.numel() > 0 and is_plain_arithmetic(injection)

    def _substituted(self, injection: Tensor) -> Problem:
        """Both solves start from their solutions, and have only to confirm them."""
        substitution = Substitution(self.block, self.norm, self.state_scale, injection)

        def adjoint(backward: Problem, _image: Tensor) -> Problem:
            return replace(backward, start=substitution.backward(backward.start), start_is_solution=True)

        problem = Problem(
            self.transition,
            substitution.states,
            (injection,),
            1,
            trusted=True,
            start_is_solution=True,
            cost="expensive",
        )
        free = self.config.backward_solver == "auto" and self.config.backward_max_iter is None
        return replace(problem, adjoint=adjoint) if free else problem
