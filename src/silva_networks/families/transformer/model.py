"""The generative equilibrium transformer: noise to image in one solve (Geng et al., 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import uncompiled
from ...operators.attention import Heads
from ...operators.layer import initial_state
from ...operators.stock import has_own_transition, is_plain_arithmetic, leaves_steps_free, snapshot
from ...operators.tokens import (
    InjectionBlock,
    SILVAEquilibriumTransformerBlock,
    check_indices,
    grid_positions,
    is_stock_block,
)
from ...solvers.checks import check_choice, check_counts, check_shape
from ...solvers.config import SolverConfig, resolve_config
from ...solvers.problem import Problem
from ...solvers.result import SolverResult, register_as_pytree
from ...solvers.solve import solve
from .fast import with_mean_corrected

_LOSSES = {"absolute": F.l1_loss, "squared": F.mse_loss}


def silva_distillation_loss(prediction: Tensor, teacher_target: Tensor, *, error: str = "absolute") -> Tensor:
    """The mean `absolute` error (the paper's) or `squared` error. The teacher gets no gradient."""
    check_choice("error", error, _LOSSES)
    check_shape("prediction", prediction, "...")
    check_shape("teacher_target", teacher_target, *prediction.shape)
    return _LOSSES[error](prediction, teacher_target.detach())


@register_as_pytree
@dataclass
class SILVAGenerativeEquilibriumOutput:
    """`state` is (batch, patches, hidden_dim). `injection` has 3·hidden_dim columns for each block."""

    output: Tensor
    state: Tensor
    injection: Tensor
    solver_result: SolverResult


class SILVAGenerativeEquilibriumTransformer(nn.Module):
    """z = blocks(z), where each block adds a function of the input image to its Q, K and V.

    Args:
        state_scale: Each default block ends in tanh(state_scale · update). `None` gives the paper's
            plain residual block, which has no fixed point and so needs a `max_iter`.
        classes: How many labels there are, if the model is to be conditioned on one.
        patch_embed: Images to (batch, hidden_dim, rows, columns), one cell a patch.
        injection_blocks: Modules from tokens to tokens, which run once.
        injection_projection: Tokens to 3·hidden_dim columns for each equilibrium block.
        equilibrium_blocks: Modules called as `block(state, qkv, class_qkv)`.
        decoder: Each token to its patch's out_channels·patch_size² values.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int | None = None,
        *,
        patch_size: int = 2,
        hidden_dim: int = 32,
        heads: int = 4,
        injection_depth: int = 1,
        equilibrium_depth: int = 2,
        expansion: int = 4,
        state_scale: float | None = 0.2,
        classes: int | None = None,
        attention_mode: str = "auto",
        query_chunk_size: int | None = None,
        patch_embed: nn.Module | None = None,
        injection_blocks: Sequence[nn.Module] | None = None,
        injection_projection: nn.Module | None = None,
        equilibrium_blocks: Sequence[nn.Module] | None = None,
        decoder: nn.Module | None = None,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__()
        out_channels = in_channels if out_channels is None else out_channels
        depth = equilibrium_depth if equilibrium_blocks is None else len(equilibrium_blocks)
        check_counts(in_channels=in_channels, out_channels=out_channels, patch_size=patch_size)
        check_counts(hidden_dim=hidden_dim, equilibrium_depth=depth, expansion=expansion)
        check_counts(0, injection_depth=injection_depth)
        if classes is not None:
            check_counts(classes=classes)
        self.config = resolve_config(config)
        if state_scale is None and self.config.max_iter is None:
            raise ValueError(
                "With state_scale=None the blocks have no fixed point, so give them a budget: config="
                "SolverConfig(solver='picard', max_iter=6, backward_mode='unrolled', on_failure='ignore')."
            )
        self.in_channels, self.out_channels, self.classes = in_channels, out_channels, classes
        self.patch_size, self.hidden_dim = patch_size, hidden_dim
        width = 3 * hidden_dim * depth

        if patch_embed is None:
            patch_embed = nn.Conv2d(in_channels, hidden_dim, patch_size, patch_size)
        if injection_blocks is None:
            attend = Heads(hidden_dim, heads, attention_mode, query_chunk_size).checked()
            injection_blocks = [InjectionBlock(attend, expansion) for _ in range(injection_depth)]
        if injection_projection is None:
            injection_projection = nn.Linear(hidden_dim, width)
        if equilibrium_blocks is None:
            equilibrium_blocks = [
                SILVAEquilibriumTransformerBlock(
                    hidden_dim,
                    heads,
                    expansion=expansion,
                    state_scale=state_scale,
                    attention_mode=attention_mode,
                    query_chunk_size=query_chunk_size,
                )
                for _ in range(depth)
            ]
        self.patch_embed = patch_embed
        self.injection_blocks = nn.ModuleList(injection_blocks)
        self.injection_projection = injection_projection
        self.equilibrium_blocks = nn.ModuleList(equilibrium_blocks)
        self.class_embedding = None if classes is None else nn.Embedding(classes, width)
        self.decoder = nn.Linear(hidden_dim, out_channels * patch_size**2) if decoder is None else decoder

    def forward(
        self,
        images: Tensor,
        *,
        labels: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Any:
        injection = self._inject(images)
        result = self._solve(injection, self._embed(labels, images.shape[0]), z0)
        output = self.decode(result.z, images.shape[2:])
        return (
            SILVAGenerativeEquilibriumOutput(output, result.z, injection, result) if return_result else output
        )

    def transition(self, state: Tensor, injection: Tensor, class_injection: Tensor | None = None) -> Tensor:
        """The map whose fixed point is the state. `class_injection` is `class_embedding(labels)`."""
        width = 3 * self.hidden_dim
        for index, block in enumerate(self.equilibrium_blocks):
            own = slice(index * width, (index + 1) * width)
            state = block(
                state, injection[..., own], None if class_injection is None else class_injection[:, own]
            )
        return state

    def decode(self, state: Tensor, size: Sequence[int]) -> Tensor:
        """The images, `size` = (height, width), that a state stands for."""
        rows, columns = (side // self.patch_size for side in size)
        patches = self.decoder(state)
        check_shape(
            "decoder(state)", patches, state.shape[0], rows * columns, self.out_channels * self.patch_size**2
        )
        return F.pixel_shuffle(patches.mT.unflatten(2, (rows, columns)), self.patch_size)

    @uncompiled
    def _solve(self, injection: Tensor, class_injection: Tensor | None, z0: Tensor | None) -> SolverResult:
        start = initial_state(z0, injection[..., : self.hidden_dim].contiguous())
        problem = Problem(self.transition, start, (injection, class_injection), 1, cost="expensive")
        own = has_own_transition(self, SILVAGenerativeEquilibriumTransformer)
        if own and all(map(is_stock_block, self.equilibrium_blocks)):
            # These blocks only add the two injections, so that is done once.
            both = injection if class_injection is None else injection + class_injection[:, None]
            transition = snapshot(self, "equilibrium_blocks").transition
            problem = replace(problem, map=transition, args=(both,), trusted=True)
            if z0 is None and leaves_steps_free(self.config) and is_plain_arithmetic(both):
                problem = with_mean_corrected(problem)
        return solve(problem, self.config)

    def _inject(self, images: Tensor) -> Tensor:
        check_shape("images", images, "batch", self.in_channels, "height", "width")
        if any(side == 0 or side % self.patch_size for side in images.shape[2:]):
            raise ValueError(
                f"Height and width must be positive multiples of patch_size, {self.patch_size}; got "
                f"{tuple(images.shape[2:])}. Pad or crop the images."
            )
        rows, columns = (side // self.patch_size for side in images.shape[2:])
        cells = self.patch_embed(images)
        check_shape("patch_embed(images)", cells, images.shape[0], self.hidden_dim, rows, columns)
        tokens = cells.flatten(2).mT.contiguous()
        tokens = tokens + grid_positions(rows, columns, tokens)
        for block in self.injection_blocks:
            tokens = block(tokens)
        injection: Tensor = self.injection_projection(tokens)
        width = 3 * self.hidden_dim * len(self.equilibrium_blocks)
        check_shape("injection_projection(tokens)", injection, images.shape[0], rows * columns, width)
        return injection

    def _embed(self, labels: Tensor | None, batch: int) -> Tensor | None:
        if self.class_embedding is None:
            if labels is not None:
                raise ValueError("labels were given to a model without classes. Build it with classes=...")
            return None
        if labels is None:
            raise ValueError(f"A model with classes={self.classes} needs labels, one integer a sample.")
        check_shape("labels", labels, batch)
        if labels.is_floating_point():
            raise ValueError(f"labels must be integers; got {labels.dtype}.")
        check_indices("labels", labels.long(), self.class_embedding.num_embeddings)
        return self.class_embedding(labels.long())
