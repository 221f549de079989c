"""Multiscale equilibria: (z₁, …, zₙ) = fuse(blocks(zᵢ, xᵢ)) (Bai, Koltun and Kolter, 2020)."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, overload

from torch import Tensor, nn

from ..._torch.modes import is_batched, uncompiled
from ..._torch.modules import snapshot
from ...operators.gate import can_bypass, fast_paths_allowed, fingerprint
from ...solvers.checks import check_choice, check_counts, check_shape
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ...solvers.result import SolverResult, register_as_pytree
from ..base import EquilibriumModule
from .layers import MultiscaleTransition, convolution


@register_as_pytree
@dataclass
class SILVAMultiscaleOutput:
    """The result of `SILVAMultiscaleDEQ`.

    Attributes:
        output: The equilibrium: one feature map for each scale, the finest first.
        states: The same tuple.
        solver_result: The solve's record.

    Examples:
        >>> result = SILVAMultiscaleDEQ(1, (4, 8))(torch.rand(2, 1, 6, 6), return_result=True)
        >>> len(result.states), result.solver_result.converged
        (2, True)
    """

    output: tuple[Tensor, ...]
    states: tuple[Tensor, ...]
    solver_result: SolverResult


class SILVAMultiscaleDEQ(EquilibriumModule):
    """Feature maps at several resolutions, found together as one equilibrium for each image.

    Args:
        in_channels: Channels of the images.
        channels: The width of each scale. A scale has half the height and width of the one before,
            rounded up.
        blocks_per_scale: Residual blocks: one number, or one for each scale.
        expansion: A block's inner channels, over its scale's.
        big_kernel_counts: How many of a block's two convolutions are 5 × 5 and not 3 × 3: one
            number, or one for each scale.
        groups: Normalisation groups, reduced where they do not divide the channels.
        dropout: The chance that a block's update loses a channel, with one mask for a solve.
        stem_stride: The stride from the image to the finest scale.
        injection_mode: Whether the image enters at the `highest` resolution or at `all`.
        input_stem: For `highest`: maps the image to the finest scale's injection.
        injection_modules: For `all`: each maps the image to one scale's injection.
        transition_module: Replaces the blocks and their fusion. It is called as
            `transition_module(states, injections)`, and returns the next states.
        config: The solver's options.
        **transition_kwargs: `interpolation` (`nearest` or `bilinear`) for going up in resolution,
            and `norm_eps` (1), which each normalisation adds to its variance.

    Raises:
        ValueError: A size is not positive, or an option belongs to a part that was replaced.

    Examples:
        >>> model = SILVAMultiscaleDEQ(3, channels=(4, 8), expansion=2)
        >>> fine, coarse = model(torch.rand(2, 3, 8, 8))
        >>> fine.shape, coarse.shape
        (torch.Size([2, 4, 8, 8]), torch.Size([2, 8, 4, 4]))
    """

    _is_unconstrained = True

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int],
        *,
        blocks_per_scale: int | Sequence[int] = 1,
        expansion: float = 5.0,
        big_kernel_counts: int | Sequence[int] = 0,
        groups: int = 4,
        dropout: float = 0.0,
        stem_stride: int = 1,
        injection_mode: str = "highest",
        input_stem: nn.Module | None = None,
        injection_modules: Sequence[nn.Module] | None = None,
        transition_module: nn.Module | None = None,
        config: SolverConfig | None = None,
        **transition_kwargs: Any,
    ) -> None:
        super().__init__(config)
        if not isinstance(channels, Sequence) or not channels:
            raise ValueError(f"channels must list each scale's width, as in (16, 32); got {channels!r}.")
        check_counts(in_channels=in_channels, stem_stride=stem_stride)
        check_counts(**{f"channels[{scale}]": width for scale, width in enumerate(channels)})
        check_choice("injection_mode", injection_mode, ("highest", "all"))
        if (injection_modules if injection_mode == "highest" else input_stem) is not None:
            raise ValueError("injection_mode='highest' takes input_stem, and 'all' takes injection_modules.")
        if stem_stride != 1 and (input_stem is not None or injection_modules is not None):
            raise ValueError("stem_stride belongs to the default stem; set the stride on your own instead.")
        if injection_modules is not None and len(injection_modules) != len(channels):
            raise ValueError(
                f"injection_modules must hold one module for each of {len(channels)} scales; "
                f"got {len(injection_modules)}."
            )
        if injection_mode == "highest" and input_stem is None:
            input_stem = _stem(in_channels, channels[0], stem_stride)
        if injection_mode == "all" and injection_modules is None:
            injection_modules = [_stem(in_channels, c, stem_stride << i) for i, c in enumerate(channels)]
        self.in_channels = in_channels
        self.channels = tuple(channels)
        self.injection_mode = injection_mode
        self.input_stem = input_stem
        self.injection_modules = nn.ModuleList(injection_modules)
        self.transition_module: Any = _transition(
            transition_module,
            channels,
            blocks_per_scale=blocks_per_scale,
            expansion=expansion,
            big_kernel_counts=big_kernel_counts,
            groups=groups,
            dropout=dropout,
            **transition_kwargs,
        )
        self._fingerprint = fingerprint(self.transition_module) if transition_module is None else None

    def inject(self, x: Tensor) -> tuple[Tensor, ...]:
        """What the image adds at each scale.

        Args:
            x: (batch, in_channels, height, width).

        Returns:
            A tuple shaped like the state, with zeros at the scales where the image does not enter.
        """
        check_shape("x", x, "batch", self.in_channels, "height", "width")
        modules = self.injection_modules if self.input_stem is None else [self.input_stem]
        parts = [module(x) for module in modules]
        for scale, part in enumerate(parts):
            check_shape(
                f"The injection at scale {scale}", part, x.shape[0], self.channels[scale], "height", "width"
            )
        for width in self.channels[len(parts) :]:
            parts.append(parts[-1].new_zeros(x.shape[0], width, *((n + 1) // 2 for n in parts[-1].shape[2:])))
        return tuple(parts)

    def transition(self, states: Sequence[Tensor], injections: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The map whose fixed point is the state.

        Args:
            states: One feature map for each scale.
            injections: `inject(x)`.

        Returns:
            The next states.
        """
        return tuple(self.transition_module(states, injections))

    @overload
    def forward(
        self, x: Tensor, *, initial_states: Sequence[Tensor] | None = ..., return_result: Literal[False] = ...
    ) -> tuple[Tensor, ...]: ...
    @overload
    def forward(
        self, x: Tensor, *, initial_states: Sequence[Tensor] | None = ..., return_result: Literal[True]
    ) -> SILVAMultiscaleOutput: ...
    def forward(
        self, x: Tensor, *, initial_states: Sequence[Tensor] | None = None, return_result: bool = False
    ) -> tuple[Tensor, ...] | SILVAMultiscaleOutput:
        """Solves for each image's feature maps.

        Args:
            x: (batch, in_channels, height, width).
            initial_states: The solve's start, shaped like the output; by default zero.
            return_result: Whether to return the solve's record too.

        Returns:
            A (batch, channels[i], heightᵢ, widthᵢ) tensor for each scale i, the finest first, or a
            `SILVAMultiscaleOutput`.

        Raises:
            ValueError: A shape is wrong.
            ConvergenceError: The solve failed.
        """
        result = self._solve(self.inject(x), initial_states)
        return SILVAMultiscaleOutput(result.z, result.z, result) if return_result else result.z

    @uncompiled
    def _solve(self, injections: tuple[Tensor, ...], initial_states: Sequence[Tensor] | None) -> SolverResult:
        start = _start(initial_states, injections)
        problem = Problem(self.transition, start, (injections,), batch_dims=1, cost="moderate")
        default_transition = can_bypass(self.transition, SILVAMultiscaleDEQ.transition)
        if default_transition and can_bypass(self.transition_module, self._fingerprint):
            problem = replace(problem, map=snapshot(self.transition_module), trusted=True)  # No inspection.
        result = self.solve(problem)
        if isinstance(self.transition_module, MultiscaleTransition) and fast_paths_allowed():
            for state in result.z:
                if state.requires_grad:
                    state.register_hook(_refuse_batched)
        return result


def _refuse_batched(grad: Tensor | None) -> None:
    if grad is not None and is_batched(grad):
        raise NotImplementedError(
            "PyTorch cannot batch the backward pass of the multiscale transition, whose channels are last "
            "in memory. Use torch.func.jacrev, or vectorize=False."
        )


def _stem(inputs: int, outputs: int, stride: int) -> nn.Conv2d:
    """Its kernel grows with the stride, so that no pixel goes unseen."""
    return convolution(inputs, outputs, max(3, 2 * stride - 1), stride)


def _transition(given: nn.Module | None, channels: Sequence[int], **options: Any) -> nn.Module:
    if given is None:
        return MultiscaleTransition(channels, **options)
    known = inspect.signature(MultiscaleTransition).parameters
    unused = [name for name, value in options.items() if name not in known or value != known[name].default]
    if unused:
        raise ValueError(
            f"Only the default transition takes {', '.join(unused)}; set that on your own instead."
        )
    return given


def _start(states: Sequence[Tensor] | None, injections: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if states is None:
        return tuple(part.new_zeros(part.shape) for part in injections)
    expected = [tuple(part.shape) for part in injections]
    got = [tuple(getattr(state, "shape", ())) for state in states]
    if got != expected:
        raise ValueError(f"initial_states must have the shapes {expected}; got {got}.")
    return tuple(state.to(part) for state, part in zip(states, injections, strict=True))
