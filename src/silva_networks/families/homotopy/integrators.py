"""Integrating ż = velocity(z), in fixed or adaptive steps, for a batch of (batch, size) states."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...operators.stepping import raise_if_lost, refuse_transforms
from ...solvers.products import Product

_MAX_ADAPTIVE_STEPS = 100_000
_NEARLY_ZERO = 1e-6  # Of the horizon. The adjoint takes a step to this time, to be compared with the start.
_MAX_RETRACING_ERROR = 100  # Times the tolerance.


def _euler(velocity: Product, z: Tensor, first: Tensor, h: float) -> Tensor:
    return z.add(first, alpha=h)


def _rk4(velocity: Product, z: Tensor, first: Tensor, h: float) -> Tensor:
    second = velocity(z.add(first, alpha=h / 2))
    third = velocity(z.add(second, alpha=h / 2))
    fourth = velocity(z.add(third, alpha=h))
    return z.add((first + fourth).add(second + third, alpha=2), alpha=h / 6)


# Each takes a step of length h from z, where `first` is velocity(z).
FIXED_STEPS = {"euler": _euler, "rk4": _rk4}
# A mode that decays at the rate λ is made to grow by steps with λh above this.
STABILITY_LIMITS = {"euler": 2.0, "rk4": 2.78}


def integrate_adaptively(
    velocity: Product, start: Tensor, horizon: float, tol: float, adjoint_tensors: tuple[Tensor, ...] | None
) -> tuple[Tensor, int]:
    """The state at `horizon` by Dormand-Prince steps, and their number.

    Given `adjoint_tensors`, the gradient goes to those by the adjoint method.
    """
    refuse_transforms("Adaptive steps", "give steps")
    try:
        import torchdiffeq
    except ImportError as error:
        raise ImportError(
            "Adaptive steps need torchdiffeq: pip install torchdiffeq, or give steps."
        ) from error
    if len(start) == 0:
        return start + velocity(start), 0
    field = _Field(velocity, start, horizon * _NEARLY_ZERO, tol)
    times: dict[str, Any] = {"dtype": torch.float32 if start.is_mps else torch.float64}  # MPS has no float64.
    options = {"norm": _worst_sample_norm, **times}
    settings: dict[str, Any] = {"rtol": tol, "atol": tol, "method": "dopri5", "options": options}
    span = torch.tensor([0.0, horizon], device=start.device, **times)
    if adjoint_tensors is None:
        return torchdiffeq.odeint(field, start, span, **settings)[-1], field.accepted
    settings |= {
        "adjoint_params": adjoint_tensors,
        "adjoint_options": {"step_t": span[1:] * _NEARLY_ZERO, **times},
    }
    end = torchdiffeq.odeint_adjoint(field, start, span, **settings)[-1]
    if end.requires_grad:
        end.register_hook(_first_order_only)
    return end, field.accepted


def _worst_sample_norm(error: Tensor) -> Tensor:
    """The worst sample sets the step, so that none is less accurate in a batch than alone."""
    return error.square().mean(-1).max().sqrt()


def _first_order_only(_grad: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("The adjoint gives first derivatives only; use adjoint=False with create_graph.")


class _Field:
    """The velocity, with the callbacks that torchdiffeq looks for by name."""

    def __init__(self, velocity: Product, start: Tensor, nearly_zero: float, tol: float) -> None:
        self._velocity = velocity
        self._start = start.detach()
        self._largest = self._start.abs().amax(1)
        self._nearly_zero = nearly_zero
        self._tol = max(tol, _NEARLY_ZERO, torch.finfo(start.dtype).eps)
        self._attempted = 0
        self.accepted = 0

    def __call__(self, _time: Tensor, z: Tensor) -> Tensor:
        return self._velocity(z)

    def callback_accept_step(self, _time: Tensor, z: Tensor, _h: Tensor) -> None:
        self.accepted += 1
        self._largest = torch.maximum(self._largest, z.detach().abs().amax(1))

    def callback_step(self, time: Tensor, z: Tensor, h: Tensor) -> None:
        self._check(time, z, h, "The flow blew up. Check the inputs, or shorten horizon.")

    def callback_step_adjoint(self, time: Tensor, augmented: tuple[Tensor, ...], h: Tensor) -> None:
        """The adjoint runs the flow backwards, which magnifies errors wherever the flow contracts."""
        z = augmented[1]
        remedy = "The adjoint could not retrace the flow backwards. Use adjoint=False."
        self._check(time, z, h, remedy)
        if time.abs() <= 2 * self._nearly_zero:
            errors = (z - self._start).abs().amax(1) / (1 + self._largest)
            raise_if_lost(errors, _MAX_RETRACING_ERROR * self._tol, z, "dopri5", self.accepted, remedy)

    def _check(self, time: Tensor, z: Tensor, h: Tensor, remedy: str) -> None:
        """Raises where torchdiffeq would fail an assertion, or go on for ever."""
        self._attempted += 1
        if self._attempted <= _MAX_ADAPTIVE_STEPS and (time.abs() + h > time.abs()) & z.isfinite().all():
            return
        with torch.no_grad():
            # The step is the fastest sample's, so that is the one to blame.
            speeds = self._velocity(z).abs().amax(1)
            limit = speeds.nan_to_num(torch.inf, torch.inf).max()
        message = f"The steps could not pass t = {abs(time.item()):.4g}. {remedy}"
        raise_if_lost(speeds, limit, z, "dopri5", self.accepted, message)
