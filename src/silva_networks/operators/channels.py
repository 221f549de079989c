"""Fields are solved with their channels last, where kernels are fastest, and returned with them first."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..solvers.result import SolverResult


def channels_last(field: Tensor) -> Tensor:
    return field.movedim(1, -1).contiguous()


def channels_first(field: Tensor) -> Tensor:
    return field.movedim(-1, 1).contiguous()


def with_channels_first(result: SolverResult) -> SolverResult:
    """The same result, so that a backward solve still reports to it."""
    result.z = _state_with_channels_first(result.z)
    result.states = [_state_with_channels_first(state) for state in result.states]
    return result


def _state_with_channels_first(state: Any) -> Any:
    return channels_first(state) if isinstance(state, Tensor) else tuple(map(channels_first, state))
