"""The Van der Pol oscillator from its equation alone, with a physics-informed equilibrium."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from scipy.integrate import solve_ivp
from torch import Tensor, nn

from ..catalog import Request
from ..reports.pictures import Trajectories
from ..run.constructor import build_family
from ..run.experiment import Batches, Experiment, Metrics, Objective, Recipe, describe_data

_START = (0.0, 0.1)
_END = 2.0
_SPACING = 0.002


def van_der_pol(_times: Any, y: Tensor) -> Tensor:
    """dy/dt for states shaped (..., 2): position and velocity."""
    position, velocity = y.unbind(-1)
    return torch.stack((velocity, (1 - position**2) * velocity - position), -1)


def _errors(error: Tensor) -> dict[str, Tensor]:
    return {"integral_absolute_error": _SPACING * error.abs().sum(), "rmse": error.square().mean().sqrt()}


def _linearised(times: Tensor, truth: Tensor) -> Metrics:
    """The baseline: the exact solution of the equation without its cubic term."""
    jacobian = times.new_tensor([[0, 1], [-1, 1]])
    path = torch.matrix_exp(times[:, None, None] * jacobian) @ times.new_tensor(_START)
    return {f"linearised_test_{name}": float(value) for name, value in _errors(path - truth).items()}


class _Physics(Objective):
    """Batches are (times,), or (times, true values) for the test, which alone sees the solution."""

    headline = "physics_loss"
    higher_is_better = False

    def __init__(self, physics_weight: float) -> None:
        self.physics_weight = physics_weight

    def loss(self, model: Any, batch: Any) -> Tensor:
        start = {"initial_time": 0.0, "initial_state": batch[0].new_tensor(_START)}
        return model.physics_loss(batch[0], van_der_pol, physics_weight=self.physics_weight, **start).total

    def scores(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        scores = {"physics_loss": self.loss(model, batch)}
        if len(batch) > 1:
            scores |= _errors(model(batch[0]) - batch[1])
        return scores


def oscillator(request: Request) -> Iterator[Experiment]:
    """Train on the equation at random times, and test against SciPy's solution."""
    grid = torch.linspace(0, _END, round(_END / _SPACING) + 1, dtype=torch.float64)
    reference = solve_ivp(
        lambda t, y: van_der_pol(t, torch.from_numpy(y)),
        (0, _END),
        _START,
        "DOP853",
        grid,
        rtol=1e-12,
        atol=1e-14,
    )
    truth = torch.from_numpy(reference.y.T)
    times = grid.float()[:, None]
    model, constructor = build_family(request, state_dim=16, output_dim=2)

    def collocation(batch: Tensor) -> tuple[Tensor]:
        """One random time in each of `len(batch)` equal intervals."""
        return (_END * (torch.arange(len(batch)) + torch.rand(len(batch)))[:, None] / len(batch),)

    def pictures(model: nn.Module) -> list[Trajectories]:
        names = ("position", "velocity")
        return [Trajectories("The model beside the reference solution", grid, truth, model(times), names)]

    yield Experiment(
        model,
        constructor,
        _Physics(physics_weight=1.0),
        Recipe(epochs=40, learning_rate=1e-2),
        Batches(torch.empty(100 * 64), size=64, transform=collocation),
        [collocation(torch.empty(500))],
        [(times, truth.float())],
        describe_data(
            f"the Van der Pol equation from {_START} to t = {_END}; tested on SciPy's DOP853",
            ("fresh collocation times", 500, len(grid)),
            "validation is by the loss, at other times",
        ),
        lambda _: _linearised(grid, truth),
        pictures=pictures,
        headline="rmse",
    )
