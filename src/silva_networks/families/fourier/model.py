"""Fourier neural operator equilibria: v = B(v, P(a)), u = Q(v) (Marwah et al., 2023)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import uncompiled
from ...operators.channels import channels_first, channels_last
from ...operators.gate import can_bypass
from ...operators.layer import Activation, initial_state
from ...solvers.checks import check_choice, check_counts, check_number, check_shape
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ...solvers.result import SolverResult
from ..base import EquilibriumModule
from ..outputs import EquilibriumOutput
from .fast import channels_last_problem
from .layers import FourierLayer, Pointwise

_BLOCK_DEFAULTS = {
    "depth": 1,
    "state_scale": 0.1,
    "activation": torch.tanh,
    "injection": "outside",
    "pointwise_width": None,
}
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
        channels: Channels of v and of g.
        modes_height: Modes kept along the first axis of a 2-D field.
        modes_width: Modes kept along its second axis.
        depth: The number of layers.
        state_scale: s.
        activation: σ.
        modes: In place of the two above, the modes of each axis of a 1-D, 2-D or 3-D field.
        injection: `inside` gives the paper's v ← σ(g + s·(Kv + Wv + b)).
        pointwise_width: Passes Kv through a two-layer GELU network of this width, as the paper does.

    Raises:
        ValueError: A size is not positive, or the modes are given in both ways.

    Examples:
        >>> block = SILVAFNODEQBlock(4, modes=(3,))
        >>> forcing = torch.randn(2, 4, 16)
        >>> block(torch.zeros_like(forcing), forcing).shape
        torch.Size([2, 4, 16])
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
        self.channels = channels
        self.modes = _resolve_modes(modes, modes_height, modes_width)
        self.state_scale = state_scale
        self.activation = activation
        self.injection = injection
        self.depth = depth
        self.pointwise_width = pointwise_width
        self.layers = nn.ModuleList(FourierLayer(channels, self.modes, pointwise_width) for _ in range(depth))

    def forward(self, state: Tensor, forcing: Tensor) -> Tensor:
        """Applies the layers once.

        Args:
            state: v, of shape (batch, channels, *grid).
            forcing: g, of the same shape.

        Returns:
            The next state.

        Raises:
            ValueError: A shape is wrong.
        """
        check_shape("state", state, "batch", self.channels, *_AXES[len(self.modes)])
        check_shape("forcing", forcing, *state.shape)
        return channels_first(self._apply_layers(self.layers, channels_last(state), channels_last(forcing)))

    def _apply_layers(self, layers: Iterable[Callable[[Tensor], Tensor]], v: Tensor, g: Tensor) -> Tensor:
        for layer in layers:
            if self.injection == "inside":
                v = self.activation(g.add(layer(v), alpha=self.state_scale))
            else:
                v = g + self.activation(self.state_scale * layer(v))
        return v


@dataclass
class SILVAOperatorOutput(EquilibriumOutput):
    """The result of `SILVAFNODEQ`.

    Attributes:
        output: The prediction, (batch, out_channels, *grid).
        state: The equilibrium, (batch, state_channels, *padded grid).
        solver_result: The solve's record.

    Examples:
        >>> result = SILVAFNODEQ(1, 4, 1, padding=2)(torch.randn(2, 1, 8, 8), return_result=True)
        >>> result.output.shape, result.state.shape
        (torch.Size([2, 1, 8, 8]), torch.Size([2, 4, 10, 10]))
    """


class SILVAFNODEQ(EquilibriumModule):
    """Maps a field a to readout(v), where v = block(v, g + Σ branch(v)) and g = forcing_lift(a).

    No weight depends on the grid, so one model runs on any uniform grid.

    Args:
        in_channels: Channels of the input field.
        state_channels: Channels of v.
        out_channels: Channels of the prediction.
        modes_height: Modes kept along the first axis of a 2-D field.
        modes_width: Modes kept along its second axis.
        block_depth: Fourier layers in the block.
        state_scale: As for `SILVAFNODEQBlock`.
        activation: As for `SILVAFNODEQBlock`.
        forcing_lift: Maps the input to g; by default a linear map of each point's channels.
        block: Replaces the default block. It is called as `block(state, forcing)`.
        readout: Maps v, without its padding, to the prediction; by default pointwise and linear.
        config: The solver's options.
        modes: As for `SILVAFNODEQBlock`. Its length sets the number of axes.
        injection: As for `SILVAFNODEQBlock`.
        pointwise_width: As for `SILVAFNODEQBlock`.
        coordinates: Whether the lift also sees each point's position, i / size along each axis.
        padding: Zeros after each axis of g, for fields that are not periodic. An integer counts
            cells. A float is a fraction of the axis, and so means the same on every grid.
        decoder_width: Gives the paper's decoder: one more Fourier layer, and then a two-layer
            pointwise network of this width.
        branches: Modules of the state, such as a boundary or a mean-field term.

    Raises:
        ValueError: A size is not positive, or an option belongs to a part that was replaced.

    Examples:
        >>> model = SILVAFNODEQ(in_channels=1, state_channels=8, out_channels=2)
        >>> model(torch.randn(3, 1, 16, 12)).shape
        torch.Size([3, 2, 16, 12])
    """

    _is_unconstrained = True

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
        super().__init__(config)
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
        for name, default in _BLOCK_DEFAULTS.items():
            if block is not None and options[name] not in (default, getattr(block, name, default)):
                raise ValueError(f"{name} belongs to the default block; set it on your own block instead.")
        if forcing_lift is None:
            forcing_lift = Pointwise(in_channels + len(modes) * coordinates, state_channels)
        self.in_channels = in_channels
        self.state_channels = state_channels
        self.out_channels = out_channels
        self.axes = _AXES[len(modes)]
        self.coordinates = coordinates
        self.padding = padding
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

    def lift(self, forcing_field: Tensor) -> Tensor:
        """Lifts the input to g, and pads it.

        Args:
            forcing_field: (batch, in_channels, *grid).

        Returns:
            (batch, state_channels, *padded grid).
        """
        check_shape("forcing_field", forcing_field, "batch", self.in_channels, *self.axes)
        batch = forcing_field.shape[0]
        if self.coordinates:
            positions = _positions(forcing_field)
            forcing_field = torch.cat((forcing_field, positions.expand(batch, *positions.shape)), 1)
        g = self.forcing_lift(forcing_field)
        check_shape("forcing_lift(forcing_field)", g, batch, self.state_channels, *self.axes)
        if not self.padding:
            return g
        return F.pad(g, [cells for size in reversed(g.shape[2:]) for cells in (0, self._padded_cells(size))])

    def transition(self, state: Tensor, forcing: Tensor) -> Tensor:
        """The map whose fixed point is the state: v ← block(v, g + Σ branch(v)).

        Args:
            state: v, of shape (batch, state_channels, *padded grid).
            forcing: g, which is `lift(forcing_field)`.

        Returns:
            The next state.
        """
        for branch in self.branches:
            forcing = forcing + branch(state)
        return self.block(state, forcing)

    @overload
    def forward(
        self, forcing_field: Tensor, *, z0: Tensor | None = ..., return_result: Literal[False] = ...
    ) -> Tensor: ...
    @overload
    def forward(
        self, forcing_field: Tensor, *, z0: Tensor | None = ..., return_result: Literal[True]
    ) -> SILVAOperatorOutput: ...
    def forward(
        self, forcing_field: Tensor, *, z0: Tensor | None = None, return_result: bool = False
    ) -> Tensor | SILVAOperatorOutput:
        """Solves for each field's state, and reads it out.

        Args:
            forcing_field: (batch, in_channels, *grid).
            z0: The solve's start, (batch, state_channels, *padded grid); by default g.
            return_result: Whether to return the state and the solve's record too.

        Returns:
            (batch, out_channels, *grid), or a `SILVAOperatorOutput`.

        Raises:
            ValueError: A shape is wrong.
            ConvergenceError: The solve failed.
        """
        result = self._solve(self.lift(forcing_field), z0)
        field = result.z
        if self.decoder is not None:
            field = self.decoder(channels_last(field)).movedim(-1, 1)
        if self.padding:
            field = field[(..., *map(slice, forcing_field.shape[2:]))]
        if not isinstance(self.readout, Pointwise):  # A user's readout may call `view`.
            field = field.contiguous()
        output = self.readout(field).contiguous()
        if not return_result:
            return output
        result.z, *result.states = (v.contiguous() for v in (result.z, *result.states))
        return SILVAOperatorOutput(output, result.z, result)

    def _padded_cells(self, size: int) -> int:
        return int(self.padding) if isinstance(self.padding, Integral) else round(self.padding * size)

    @uncompiled
    def _solve(self, g: Tensor, z0: Tensor | None) -> SolverResult:
        start = g if z0 is None else initial_state(z0, g)
        block: Any = self.block
        if not (
            can_bypass(self.transition, SILVAFNODEQ.transition, traceable=True)
            and can_bypass(block, SILVAFNODEQBlock, recurse=False, traceable=True)
        ):
            return self.solve(Problem(self.transition, start.contiguous(), (g.contiguous(),), batch_dims=1))
        check_shape("forcing_lift(forcing_field)", g, "batch", block.channels, *_AXES[len(block.modes)])
        result = self.solve(channels_last_problem(self, channels_last(g), channels_last(start)))
        result.z, *result.states = (v.movedim(-1, 1) for v in (result.z, *result.states))
        return result


def _positions(field: Tensor) -> Tensor:
    """(axes, *grid): each point's index along each axis, over that axis's size."""
    dtype = torch.promote_types(field.dtype, torch.float32)
    lines = [torch.arange(size, dtype=dtype, device=field.device) / size for size in field.shape[2:]]
    return torch.stack(torch.meshgrid(*lines, indexing="ij")).to(field.dtype)


def silva_fno_deq(**kwargs: Any) -> SILVAFNODEQ:
    """Builds a `SILVAFNODEQ`.

    Args:
        **kwargs: The arguments of its constructor.

    Returns:
        The model.

    Examples:
        >>> silva_fno_deq(in_channels=1, state_channels=4, out_channels=1).state_channels
        4
    """
    return SILVAFNODEQ(**kwargs)
