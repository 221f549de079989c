"""A causal transformer equilibrium (after Bai, Kolter and Koltun, 2019):

h = x + Attention(z),    z = LayerNorm(h + MLP(LayerNorm(h)))
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..operators.causal import CausalBlock
from ..operators.layer import initial_state
from ..solvers.checks import check_counts, check_shape
from ..solvers.config import SolverConfig, resolve_config
from ..solvers.problem import Problem
from ..solvers.solve import solve
from .outputs import EquilibriumOutput


@dataclass
class SILVASequenceOutput(EquilibriumOutput):
    """`output` and `state` have a row for each token."""


class SILVASequenceDEQ(nn.Module):
    """One transformer layer that attends to its own output. Each sequence is solved on its own.

    The residual path starts at the input and not at the state. One from the state would put the
    Jacobian's eigenvalues near 1.

    Args:
        vocab_size: For tokens shaped (batch, length). The output is then their logits, unless
            `output_dim` says otherwise.
        input_dim: For features shaped (batch, length, input_dim). With neither they are `dim` wide.
        output_dim: The width of a linear readout. Without one, features give the state itself.
        local_window: The tokens that each attends to, itself included. Their states carry what
            came earlier.
        inner_dim: The MLP's width, 4 × `dim` unless given.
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
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__()
        sizes = {"dim": dim, "vocab_size": vocab_size, "input_dim": input_dim, "output_dim": output_dim}
        check_counts(**{name: size for name, size in sizes.items() if size is not None})
        if vocab_size and input_dim:
            raise ValueError("Give vocab_size for tokens or input_dim for features; got both.")
        self.dim, self.vocab_size, self.input_dim = dim, vocab_size, input_dim
        self.source: nn.Module = nn.Linear(input_dim, dim) if input_dim else nn.Identity()
        if vocab_size:
            self.source = nn.Embedding(vocab_size, dim)
        self.block = CausalBlock(dim, heads, dropout, local_window, inner_dim)
        # The norms magnify what is small. A constant that outweighs the attention keeps a new model
        # contracting even on inputs near zero.
        with torch.no_grad():
            self.block.output.weight.mul_(0.5)
            self.block.output.bias.copy_(0.5 * (-1) ** torch.arange(dim))
        self.norm = nn.LayerNorm(dim)
        output_dim = output_dim or vocab_size
        self.readout = nn.Linear(dim, output_dim) if output_dim else nn.Identity()
        self.config = resolve_config(config)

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
        x = x.long()
        if len(strays := x[(x < 0) | (x >= self.vocab_size)]):
            raise ValueError(f"Tokens must be from 0 to {self.vocab_size - 1}; got {int(strays[0])}.")
        return self.source(x)

    def transition(self, z: Tensor, injection: Tensor) -> Tensor:
        """One step, where `injection` is `inject(x)`."""
        return self.norm(self.block(z, injection))

    def forward(self, x: Tensor, *, z0: Tensor | None = None, return_result: bool = False) -> Any:
        injection = self.inject(x)
        start = self.norm(injection) if z0 is None else initial_state(z0, injection)
        result = solve(Problem(self.transition, start, (injection,), 1), self.config)
        output = self.readout(result.z)
        return SILVASequenceOutput(output, result.z, result) if return_result else output
