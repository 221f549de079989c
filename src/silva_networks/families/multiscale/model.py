"""Multiscale equilibria: (z₁, …, zₙ) = fuse(blocks(zᵢ, xᵢ)) (Bai, Koltun and Kolter, 2020)."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..._torch.modes import is_batched, is_transformed, uncompiled
from ...operators.channels import with_channels_first
from ...operators.stock import has_own_transition, is_stock, leaves_steps_free, outline, snapshot
from ...solvers.checks import check_choice, check_counts, check_shape
from ...solvers.config import SolverConfig, resolve_config
from ...solvers.problem import Problem
from ...solvers.result import SolverResult, register_as_pytree
from ...solvers.solve import solve
from .fast import LEAST_EXPANSION, lagging_problem
from .layers import MultiscaleTransition, convolution


@register_as_pytree
@dataclass
class SILVAMultiscaleOutput:
    """`output` and `states` are both the equilibrium: a feature map a scale, the finest first."""

    output: tuple[Tensor, ...]
    states: tuple[Tensor, ...]
    solver_result: SolverResult


class SILVAMultiscaleDEQ(nn.Module):
    """Feature maps at several resolutions, found together as one equilibrium for each image.

    Args:
        channels: Of each scale. A scale has half the height and width of the last, rounded up.
        stem_stride: The stride from the image to the finest scale.
        injection_mode: Whether the image enters at the `highest` resolution or at `all`.
        input_stem: For `highest`: maps the image to the finest scale's injection.
        injection_modules: For `all`: each maps the image to one scale's injection.
        transition_module: Called as `transition_module(states, injections)`. The default is a
            `MultiscaleTransition`, which takes the other arguments and `transition_kwargs`.
    """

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
        super().__init__()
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
        self.in_channels, self.channels, self.injection_mode = in_channels, tuple(channels), injection_mode
        self.input_stem, self.injection_modules = input_stem, nn.ModuleList(injection_modules)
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
        self.config = resolve_config(config)
        lags = transition_module is None and expansion >= LEAST_EXPANSION
        self._built = outline(self.transition_module) if lags else None

    def inject(self, x: Tensor) -> tuple[Tensor, ...]:
        """What the image adds at each scale, shaped like the state; zero where it does not enter."""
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
        """One step, where `injections` is `inject(x)`."""
        return tuple(self.transition_module(states, injections))

    def forward(
        self, x: Tensor, *, initial_states: Sequence[Tensor] | None = None, return_result: bool = False
    ) -> Any:
        """A tuple of feature maps, the finest first."""
        result = self._solve(self.inject(x), initial_states)
        return SILVAMultiscaleOutput(result.z, result.z, result) if return_result else result.z

    @uncompiled
    def _solve(self, injections: tuple[Tensor, ...], initial_states: Sequence[Tensor] | None) -> SolverResult:
        start, module = _start(initial_states, injections), self.transition_module
        stock = has_own_transition(self, SILVAMultiscaleDEQ) and is_stock(self._built, module)
        if stock and leaves_steps_free(self.config) and not is_transformed():
            problem = lagging_problem(snapshot(module), start, injections)
            result = with_channels_first(solve(problem, self.config))
        else:
            result = solve(Problem(self.transition, start, (injections,), 1), self.config)
        if isinstance(module, MultiscaleTransition) and not is_transformed():
            for state in filter(lambda state: state.requires_grad, result.z):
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
    if unused := [
        name for name, value in options.items() if name not in known or value != known[name].default
    ]:
        raise ValueError(
            f"Only the default transition takes {', '.join(unused)}; set that on your own instead."
        )
    return given


def _start(states: Sequence[Tensor] | None, injections: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if states is None:
        return tuple(part.new_zeros(part.shape) for part in injections)
    expected, got = ([tuple(getattr(part, "shape", ())) for part in parts] for parts in (injections, states))
    if got != expected:
        raise ValueError(f"initial_states must have the shapes {expected}; got {got}.")
    return tuple(state.to(part) for state, part in zip(states, injections, strict=True))
