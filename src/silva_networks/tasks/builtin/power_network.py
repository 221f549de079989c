"""DAE-PINN on a three-bus power network (Moya and Lin, 2021).

Two networks give all the stages of a Gauss step at once. They learn from the Runge-Kutta equations
and the constraint alone; our own Newton steps provide only the reference that they are tested on.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...families.dae.model import SILVAImplicitDAEStep
from ...families.dae.tableaus import collocation_tableau
from ..catalog import Request
from ..reports.pictures import Trajectories
from ..run.constructor import build_family
from ..run.experiment import Batches, Experiment, Metrics, Objective, Recipe, describe_data

NAMES = ("omega1", "omega2", "delta2", "delta3", "voltage")
START = (0.0, 0.0, 0.1, 0.1)
_STEP = 0.1
_STEPS = 80
_STAGES = 32


def dynamics(y: Tensor, z: Tensor) -> Tensor:
    """dy/dt for y = (ω₁, ω₂, δ₂, δ₃), given the load bus's voltage z."""
    omega1, omega2, delta2, delta3 = y.unbind(-1)
    voltage = z[..., 0]
    exchange = 10.5 * voltage * torch.sin(delta2 - delta3)
    p = 10.71 * delta2.sin() + exchange - 2
    q = 10.2 * voltage * delta3.sin() - exchange + 3
    rates = (
        (p + q - 0.05 * omega1) / 0.052,
        (-0.05 * omega2 - p) / 0.0531,
        omega2 - omega1,
        -omega1 - 200 * q,
    )
    return torch.stack(rates, -1)


def constraint(y: Tensor, z: Tensor) -> Tensor:
    """The reactive power balance at the load bus, which is zero on a solution."""
    delta2 = y[..., 2:3]
    delta3 = y[..., 3:]
    return 20 * z - 10.2 * delta3.cos() - 10.5 * torch.cos(delta3 - delta2) + 0.1 / z


def reference(solver: Any, steps: int = _STEPS) -> Tensor:
    """The five variables after each step from the start, in float64."""
    opening = torch.logspace(-4, -1, 12, dtype=torch.float64)[:-1]  # Short steps, for δ₃'s transient.
    half_steps = _STEP / 2 * torch.arange(2, 2 * steps + 1, dtype=torch.float64)
    times = torch.cat((opening.new_zeros(1), opening, half_steps))
    y = times.new_tensor([START])
    return torch.cat(solver.integrate(y, y.new_ones(1, 1), times, dynamics, constraint), 2)[12::2, 0]


class _GatedNetwork(nn.Module):
    """H ← (1 − S)U + SV with S = sin(WH + b), where U and V encode the input."""

    def __init__(self, in_dim: int, width: int, depth: int, out_dim: int) -> None:
        super().__init__()
        self.encoders = nn.Linear(in_dim, 2 * width)
        self.output = nn.Linear(width, out_dim)
        self.gates = nn.ModuleList(nn.Linear(width if layer else in_dim, width) for layer in range(depth))
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, values: Tensor) -> Tensor:
        u, v = self.encoders(values).sin().chunk(2, -1)
        for gate in self.gates:
            values = torch.lerp(u, v, gate(values).sin())
        return self.output(values)


class StageNetwork(nn.Module):
    """y ↦ (Y, Z) at every stage and, last, at the endpoint."""

    def __init__(self, stages: int, width: int) -> None:
        super().__init__()
        self.differential = _GatedNetwork(4, width, 3, 4 * (stages + 1))
        self.algebraic = _GatedNetwork(4, width // 2, 2, stages + 1)

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        stages = self.differential(2 * y).unflatten(-1, (-1, 4))
        voltages = F.softplus(0.2 * self.algebraic(2 * y) + 0.55)
        return stages * y.new_tensor([4.0, 4.0, 0.5, 0.5]), voltages[..., None]


class _StageEquations(Objective):
    """The equation for δ₃ is a thousand times stiffer than the others, so the residuals are weighted
    by the inverse of their Jacobian at rest. The loss is then near the stages' squared error."""

    headline = "equation_loss"
    higher_is_better = False

    def __init__(self) -> None:
        tableau = collocation_tableau("gauss", _STAGES)
        self._weights = _STEP * torch.cat((tableau.a, tableau.b[None]))
        rest = self._weights.new_tensor([0, 0, 0, 0, 1]).repeat(1, _STAGES + 1, 1)
        jacobian: Any = torch.autograd.functional.jacobian(
            lambda u: self._residuals(rest[:, 0, :4], u[..., :4], u[..., 4:]), rest
        )
        self._weights = self._weights.float()
        self._inverse = jacobian.view(rest.numel(), -1).inverse().float()

    def _residuals(self, y: Tensor, stages: Tensor, voltages: Tensor) -> Tensor:
        defects = stages - y[:, None] - self._weights.to(y) @ dynamics(stages[:, :-1], voltages[:, :-1])
        return torch.cat((defects, constraint(stages, voltages)), 2).flatten(1)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        residuals = self._residuals(batch[0], *model(batch[0]))
        return F.linear(residuals, self._inverse.to(residuals)).square().mean()

    def scores(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {"equation_loss": self.loss(model, batch)}


def _rollout(model: nn.Module) -> Tensor:
    """The five variables at the start and after each of the model's steps."""
    path = [torch.tensor([*START, 1.0])]
    for _ in range(_STEPS):
        path.append(torch.cat(model(path[-1][:4]), 1)[-1])
    return torch.stack(path)


def power_network(request: Request) -> Iterator[Experiment]:
    """Train one step on its equations, and test 80 steps in a row against the reference."""
    solver, constructor = build_family(request, **vars(collocation_tableau("radau", 5)))
    solution = cache(partial(reference, solver))

    @torch.no_grad()
    def errors(model: nn.Module) -> Metrics:
        truth = solution()
        start = truth.new_tensor([[*START, 1.0]])
        times = _STEP * torch.arange(_STEPS + 1, dtype=truth.dtype)
        euler = SILVAImplicitDAEStep().integrate(start[:, :4], start[:, 4:], times, dynamics, constraint)
        values, baseline = (
            ((guess[1:] - truth).norm(dim=0) / truth.norm(dim=0)).tolist()
            for guess in (_rollout(model), torch.cat(euler, 2)[:, 0])
        )
        each = {f"test_relative_l2_{name}": value for name, value in zip(NAMES, values, strict=True)}
        return {"test_relative_l2": fmean(values), **each, "backward_euler_test_relative_l2": fmean(baseline)}

    def pictures(model: nn.Module) -> list[Trajectories]:
        times = _STEP * torch.arange(1, _STEPS + 1)
        title = "The network's steps beside the reference solution"
        return [Trajectories(title, times, solution(), _rollout(model)[1:], NAMES)]

    def random_starts(like: Tensor) -> tuple[Tensor]:
        return (torch.rand(len(like), 4) - 0.5,)

    yield Experiment(
        StageNetwork(_STAGES, 64),
        constructor,
        _StageEquations(),
        Recipe(epochs=200, learning_rate=5e-3),
        Batches(torch.empty(100 * 64), size=64, transform=random_starts),
        [random_starts(torch.empty(1000))],
        [random_starts(torch.empty(1000))],
        describe_data(
            "the three-bus equations; the constructor is that of the reference's integrator",
            ("fresh starts", 1000, f"{_STEPS} steps of {_STEP} from {START}"),
            "random starts are uniform in [-0.5, 0.5]⁴",
        ),
        errors,
        pictures=pictures,
        headline="relative_l2",
    )
