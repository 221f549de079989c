"""Fourier neural operator equilibria: v = B(v, P(a)), u = Q(v) (Marwah et al., 2023)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import is_transformed, uncompiled
from ...operators.channels import channels_first, channels_last
from ...operators.layer import Activation, initial_state, is_plain, known_activation
from ...operators.stock import leaves_steps_free
from ...solvers.checks import check_choice, check_counts, check_number, check_shape
from ...solvers.config import SolverConfig, resolve_config
from ...solvers.problem import Problem
from ...solvers.result import SolverResult
from ...solvers.solve import solve
from ..outputs import EquilibriumOutput
from .fast import fused_problem
from .layers import FourierLayer, Pointwise

_AXES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def _resolve_modes(modes: Sequence[int] | None, height: int, width: int) -> tuple[int, ...]:
    check_counts(modes_height=height, modes_width=width)
    if modes is None:
        return height, width
    if (height, width) != (4, 4):
        raise ValueError("Give either modes or modes_height and modes_width, not both.")
    if not isinstance(modes, Sequence) or len(modes) not in _AXES:
        raise ValueError(f"modes must hold a count for each of 1, 2 or 3 axes, as in (12,); got {modes!r}.")
    check_counts(**{f"modes[{axis}]": count for axis, count in enumerate(modes)})
    return tuple(modes)


class SILVAFNODEQBlock(nn.Module):
    """`depth` layers v ← g + σ(s·(Kv + Wv + b)), where K mixes the channels of each low Fourier mode.

    Args:
        state_scale: s.
        modes: The modes of each axis, for a field of 1, 2 or 3 dimensions.
        injection: `inside` gives the paper's v ← σ(g + s·(Kv + Wv + b)).
        pointwise_width: Passes Kv through a two-layer GELU network of this width, as the paper does.
    """

    def __init__(
        self,
        channels: int,
        *,
        modes_height: int = 4,
        modes_width: int = 4,
        depth: int = 1,
        state_scale: float = 0.1,
        activation: Activation = torch.tanh,
        modes: Sequence[int] | None = None,
        injection: str = "outside",
        pointwise_width: int | None = None,
    ) -> None:
        super().__init__()
        check_counts(channels=channels, depth=depth)
        check_number("state_scale", state_scale)
        check_choice("injection", injection, ("outside", "inside"))
        self.channels, self.modes = channels, _resolve_modes(modes, modes_height, modes_width)
        self.state_scale, self.activation, self.injection = state_scale, activation, injection
        self.depth, self.pointwise_width = depth, pointwise_width
        self.layers = nn.ModuleList(FourierLayer(channels, self.modes, pointwise_width) for _ in range(depth))

    def forward(self, state: Tensor, forcing: Tensor) -> Tensor:
        check_shape("state", state, "batch", self.channels, *_AXES[len(self.modes)])
        check_shape("forcing", forcing, *state.shape)
        v, g = channels_last(state), channels_last(forcing)
        return channels_first(self._prepare(g)(v, g))

    def _prepare(self, like: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """B(v, g), with channels last."""
        layers: list[Any] = list(self.layers)
        fields = [layer.prepare(like) if is_plain(layer, FourierLayer) else layer for layer in layers]
        scale, activation, inside = self.state_scale, self.activation, self.injection == "inside"

        def block(v: Tensor, g: Tensor) -> Tensor:
            for field in fields:
                v = activation(g.add(field(v), alpha=scale)) if inside else g + activation(scale * field(v))
            return v

        return block

    def _problem(self, g: Tensor, start: Tensor) -> Problem:
        """v = B(v, g), with channels last."""
        layers: list[Any] = list(self.layers)
        known = known_activation(self.activation)
        affine = all(is_plain(layer, FourierLayer) and layer.is_affine() for layer in layers)
        if known and affine and not is_transformed():
            return fused_problem(layers, self.state_scale, known, self.injection == "inside", g, start)
        return Problem(self._prepare(g), start, (g,), 1, cost="moderate")


@dataclass
class SILVAOperatorOutput(EquilibriumOutput):
    """`state` is on the padded grid and `output` on the input's."""


class SILVAFNODEQ(nn.Module):
    """v = block(v, g + Σ branch(v)) with g = forcing_lift(a), followed by a readout, on any grid.

    Args:
        modes, injection, pointwise_width: As for `SILVAFNODEQBlock`.
        coordinates: Whether the lift also sees each point's position, i / size along each axis.
        padding: Zeros after each axis of g, for fields that are not periodic. An integer counts
            cells. A float is a fraction of the axis, and so means the same on every grid.
        decoder_width: Gives the paper's decoder: one more Fourier layer, and then a two-layer
            pointwise network of this width.
        branches: Modules of the state, such as a boundary or a mean-field term.
    """

    def __init__(
        self,
        in_channels: int,
        state_channels: int,
        out_channels: int,
        *,
        modes_height: int = 4,
        modes_width: int = 4,
        block_depth: int = 1,
        state_scale: float = 0.1,
        activation: Activation = torch.tanh,
        forcing_lift: nn.Module | None = None,
        block: nn.Module | None = None,
        readout: nn.Module | None = None,
        config: SolverConfig | None = None,
        modes: Sequence[int] | None = None,
        injection: str = "outside",
        pointwise_width: int | None = None,
        coordinates: bool = False,
        padding: int | float = 0,
        decoder_width: int | None = None,
        branches: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        check_counts(in_channels=in_channels, state_channels=state_channels, out_channels=out_channels)
        check_counts(block_depth=block_depth)
        if isinstance(padding, Integral):
            check_counts(0, padding=padding)
        else:
            check_number("padding, as a fraction,", padding, 0, 1, closed="both")
        if modes is None and (modes_height, modes_width) == (4, 4) and isinstance(block, SILVAFNODEQBlock):
            modes = block.modes
        modes = _resolve_modes(modes, modes_height, modes_width)
        options: dict[str, Any] = {
            "depth": block_depth,
            "state_scale": state_scale,
            "activation": activation,
            "injection": injection,
            "pointwise_width": pointwise_width,
        }
        for (name, value), default in zip(
            options.items(), (1, 0.1, torch.tanh, "outside", None), strict=True
        ):
            if block is not None and value not in (default, getattr(block, name, default)):
                raise ValueError(f"{name} belongs to the default block; set it on your own block instead.")
        if forcing_lift is None:
            forcing_lift = Pointwise(in_channels + len(modes) * coordinates, state_channels)
        self.in_channels, self.state_channels, self.out_channels = in_channels, state_channels, out_channels
        self.axes, self.coordinates, self.padding = _AXES[len(modes)], coordinates, padding
        self.forcing_lift = forcing_lift
        self.block = SILVAFNODEQBlock(state_channels, modes=modes, **options) if block is None else block
        self.branches = nn.ModuleList(branches)
        self.decoder = None
        if decoder_width is not None:
            check_counts(decoder_width=decoder_width)
            if readout is not None:
                raise ValueError("decoder_width builds the readout; give one or the other.")
            self.decoder = FourierLayer(state_channels, modes, pointwise_width)
            hidden = Pointwise(state_channels, decoder_width)
            readout = nn.Sequential(hidden, nn.GELU(), Pointwise(decoder_width, out_channels))
        self.readout = Pointwise(state_channels, out_channels) if readout is None else readout
        self.config = resolve_config(config)

    def lift(self, forcing_field: Tensor) -> Tensor:
        """g, padded: the block's second argument."""
        check_shape("forcing_field", forcing_field, "batch", self.in_channels, *self.axes)
        grid = forcing_field.shape[2:]
        if self.coordinates:
            lines = [(torch.arange(size, dtype=torch.float64) / size).to(forcing_field) for size in grid]
            positions = torch.stack(torch.meshgrid(*lines, indexing="ij"))
            forcing_field = torch.cat((forcing_field, positions.expand(forcing_field.shape[0], -1, *grid)), 1)
        g = self.forcing_lift(forcing_field)
        check_shape("forcing_lift(forcing_field)", g, forcing_field.shape[0], self.state_channels, *self.axes)
        return F.pad(g, [n for size in g.shape[:1:-1] for n in (0, self._cells(size))]) if self.padding else g

    def forward(self, forcing_field: Tensor, *, z0: Tensor | None = None, return_result: bool = False) -> Any:
        result = self._solve(self.lift(forcing_field), z0)
        field = result.z
        if self.decoder is not None:
            field = self.decoder(channels_last(field)).movedim(-1, 1)
        if self.padding:
            field = field[(..., *map(slice, forcing_field.shape[2:]))]
        output = self.readout(
            field if isinstance(self.readout, Pointwise) else field.contiguous()
        ).contiguous()
        if not return_result:
            return output
        result.z, *result.states = (v.contiguous() for v in (result.z, *result.states))
        return SILVAOperatorOutput(output, result.z, result)

    def _cells(self, size: int) -> int:
        return int(self.padding) if isinstance(self.padding, Integral) else round(self.padding * size)

    @uncompiled
    def _solve(self, g: Tensor, z0: Tensor | None) -> SolverResult:
        start = g if z0 is None else initial_state(z0, g)
        block: Any = self.block
        if not is_plain(block, SILVAFNODEQBlock):
            transition = _with_branches(block, list(self.branches))
            return solve(Problem(transition, start.contiguous(), (g.contiguous(),), 1), self.config)
        check_shape("forcing_lift(forcing_field)", g, "batch", block.channels, *_AXES[len(block.modes)])
        g, config = channels_last(g), self.config
        start = g if z0 is None else channels_last(start)
        if self.branches:
            branches = [lambda v, b=b: b(channels_first(v)).movedim(1, -1) for b in self.branches]
            problem = Problem(_with_branches(block._prepare(g), branches), start, (g,), 1)
        else:
            problem = block._problem(g, start)
        if not leaves_steps_free(config):
            problem = replace(problem, iteration=None)
        result = solve(problem, config)
        result.z, *result.states = (v.movedim(-1, 1) for v in (result.z, *result.states))
        return result


def _with_branches(block: Callable[..., Tensor], branches: Sequence[Any]) -> Callable[..., Tensor]:
    return lambda v, g: block(v, sum((branch(v) for branch in branches), g))


def silva_fno_deq(**kwargs: Any) -> SILVAFNODEQ:
    """A `SILVAFNODEQ`, from its constructor's keywords."""
    return SILVAFNODEQ(**kwargs)
