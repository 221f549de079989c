"""The generative equilibrium transformer: noise to image in one solve (Geng et al., 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, overload

from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import uncompiled
from ..._torch.modules import snapshot
from ...operators.gate import can_bypass, fingerprint
from ...operators.layer import initial_state
from ...operators.tokens import check_indices
from ...solvers.checks import check_choice, check_counts, check_shape
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ...solvers.result import SolverResult, register_as_pytree
from ..base import EquilibriumModule
from .fast import fused_problem
from .layers import InjectionBlock, SILVAEquilibriumTransformerBlock, grid_positions

_LOSSES = {"absolute": F.l1_loss, "squared": F.mse_loss}


def silva_distillation_loss(prediction: Tensor, teacher_target: Tensor, *, error: str = "absolute") -> Tensor:
    """The mean error of a student's output from its teacher's.

    Args:
        prediction: The student's output, of any shape.
        teacher_target: The teacher's, of the same shape. It gets no gradient.
        error: `absolute`, as in the paper, or `squared`.

    Returns:
        A scalar.

    Raises:
        ValueError: The shapes differ, or `error` is unknown.

    Examples:
        >>> silva_distillation_loss(torch.tensor([1.0, -3.0]), torch.zeros(2))
        tensor(2.)
    """
    check_choice("error", error, _LOSSES)
    check_shape("prediction", prediction, "...")
    check_shape("teacher_target", teacher_target, *prediction.shape)
    return _LOSSES[error](prediction, teacher_target.detach())


@register_as_pytree
@dataclass
class SILVAGenerativeEquilibriumOutput:
    """The result of `SILVAGenerativeEquilibriumTransformer`.

    Attributes:
        output: The images, (batch, out_channels, height, width).
        state: The equilibrium, (batch, patches, hidden_dim).
        injection: What the input adds to Q, K and V: (batch, patches, 3·hidden_dim·blocks).
        solver_result: The solve's record.

    Examples:
        >>> model = SILVAGenerativeEquilibriumTransformer(1, hidden_dim=8)
        >>> model(torch.randn(2, 1, 4, 4), return_result=True).state.shape
        torch.Size([2, 4, 8])
    """

    output: Tensor
    state: Tensor
    injection: Tensor
    solver_result: SolverResult


class SILVAGenerativeEquilibriumTransformer(EquilibriumModule):
    """Maps noise to an image through z = blocks(z), where each block adds a function of the noise
    to its Q, K and V.

    Args:
        in_channels: Channels of the input images.
        out_channels: Channels of the output images; by default `in_channels`.
        patch_size: The side of the square that one token stands for.
        hidden_dim: The width of a token.
        heads: Attention heads, which must divide `hidden_dim`.
        injection_depth: Ordinary transformer blocks that the input passes through once.
        equilibrium_depth: Blocks in one step of the equilibrium.
        expansion: The hidden width of each block's MLP, over `hidden_dim`.
        state_scale: Each default block ends in tanh(state_scale · update). `None` gives the paper's
            plain residual block, which has no fixed point and so needs a `max_iter`.
        classes: How many labels there are, if the model is to be conditioned on one.
        attention_mode: As for `SILVAInjectedSelfAttention`.
        query_chunk_size: As for `SILVAInjectedSelfAttention`.
        patch_embed: Images to (batch, hidden_dim, rows, columns), one cell a patch.
        injection_blocks: Modules from tokens to tokens, which run once.
        injection_projection: Tokens to 3·hidden_dim columns for each equilibrium block.
        equilibrium_blocks: Modules called as `block(state, qkv, class_qkv)`.
        decoder: Each token to its patch's out_channels·patch_size² values.
        config: The solver's options.

    Raises:
        ValueError: A size is not positive, or `state_scale=None` comes without `max_iter`.

    Examples:
        >>> model = SILVAGenerativeEquilibriumTransformer(1, hidden_dim=8, classes=3)
        >>> model(torch.randn(2, 1, 4, 4), labels=torch.tensor([0, 2])).shape
        torch.Size([2, 1, 4, 4])
    """

    _is_unconstrained = True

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
        super().__init__(config)
        out_channels = in_channels if out_channels is None else out_channels
        depth = equilibrium_depth if equilibrium_blocks is None else len(equilibrium_blocks)
        check_counts(in_channels=in_channels, out_channels=out_channels, patch_size=patch_size)
        check_counts(hidden_dim=hidden_dim, equilibrium_depth=depth, expansion=expansion)
        check_counts(0, injection_depth=injection_depth)
        if classes is not None:
            check_counts(classes=classes)
        if state_scale is None and self.config.max_iter is None and self.config.train_tol is None:
            raise ValueError(
                "With state_scale=None the blocks have no fixed point, so give them a budget: config="
                "SolverConfig(solver='picard', max_iter=6, backward_mode='unrolled', on_failure='ignore')."
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.classes = classes
        self.patch_size = patch_size
        self.hidden_dim = hidden_dim
        width = 3 * hidden_dim * depth

        if patch_embed is None:
            patch_embed = nn.Conv2d(in_channels, hidden_dim, patch_size, patch_size)
        if injection_blocks is None:
            injection_blocks = [
                InjectionBlock(hidden_dim, heads, expansion, attention_mode, query_chunk_size)
                for _ in range(injection_depth)
            ]
        if injection_projection is None:
            injection_projection = nn.Linear(hidden_dim, width)
        has_default_blocks = equilibrium_blocks is None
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
        self._fingerprint = fingerprint(self.equilibrium_blocks) if has_default_blocks else None

    def transition(self, state: Tensor, injection: Tensor, class_injection: Tensor | None = None) -> Tensor:
        """The map whose fixed point is the state: each equilibrium block in turn.

        Args:
            state: (batch, patches, hidden_dim).
            injection: The `injection` of a result.
            class_injection: `class_embedding(labels)`, if the model has classes.

        Returns:
            The next state.
        """
        width = 3 * self.hidden_dim
        for index, block in enumerate(self.equilibrium_blocks):
            columns = slice(index * width, (index + 1) * width)
            class_qkv = None if class_injection is None else class_injection[:, columns]
            state = block(state, injection[..., columns], class_qkv)
        return state

    @overload
    def forward(
        self,
        images: Tensor,
        *,
        labels: Tensor | None = ...,
        z0: Tensor | None = ...,
        return_result: Literal[False] = ...,
    ) -> Tensor: ...
    @overload
    def forward(
        self,
        images: Tensor,
        *,
        labels: Tensor | None = ...,
        z0: Tensor | None = ...,
        return_result: Literal[True],
    ) -> SILVAGenerativeEquilibriumOutput: ...
    def forward(
        self,
        images: Tensor,
        *,
        labels: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Tensor | SILVAGenerativeEquilibriumOutput:
        """Solves for each image's tokens, and decodes them.

        Args:
            images: (batch, in_channels, height, width), with sides that `patch_size` divides.
            labels: (batch,) integers, if the model has classes.
            z0: The solve's start, (batch, patches, hidden_dim); by default zero.
            return_result: Whether to return the state and the solve's record too.

        Returns:
            Images of shape (batch, out_channels, height, width), or a
            `SILVAGenerativeEquilibriumOutput`.

        Raises:
            ValueError: A shape or a label is wrong, or labels are missing.
            ConvergenceError: The solve failed.
        """
        injection = self._inject(images)
        result = self._solve(injection, self._embed(labels, images.shape[0]), z0)
        output = self.decode(result.z, images.shape[2:])
        if not return_result:
            return output
        return SILVAGenerativeEquilibriumOutput(output, result.z, injection, result)

    def decode(self, state: Tensor, size: Sequence[int]) -> Tensor:
        """The images that a state stands for.

        Args:
            state: (batch, patches, hidden_dim).
            size: The images' (height, width).

        Returns:
            (batch, out_channels, height, width).
        """
        rows, columns = (side // self.patch_size for side in size)
        patches = self.decoder(state)
        check_shape(
            "decoder(state)", patches, state.shape[0], rows * columns, self.out_channels * self.patch_size**2
        )
        # As `F.pixel_shuffle`, whose backward fails on an empty batch.
        pixels = patches.unflatten(2, (-1, self.patch_size, self.patch_size)).unflatten(1, (rows, columns))
        return pixels.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3).contiguous()

    @uncompiled
    def _solve(self, injection: Tensor, class_injection: Tensor | None, z0: Tensor | None) -> SolverResult:
        start = initial_state(z0, injection[..., : self.hidden_dim].contiguous())
        default_transition = can_bypass(self.transition, SILVAGenerativeEquilibriumTransformer.transition)
        if default_transition and can_bypass(self.equilibrium_blocks, self._fingerprint):
            both = injection if class_injection is None else injection + class_injection[:, None]
            return self.solve(fused_problem(snapshot(self.equilibrium_blocks), start, both))
        args = (injection, class_injection)
        return self.solve(Problem(self.transition, start, args, batch_dims=1, cost="expensive"))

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
