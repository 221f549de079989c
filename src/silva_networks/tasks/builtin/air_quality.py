"""PM2.5 at hidden stations, from the other stations and the wind in the same hour."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...families.physics_graph import SILVAGraphConvectionDiffusion, graph_convection_diffusion
from ..catalog import Request, TaskError
from ..reports.pictures import Parity
from ..run.constructor import build_family
from ..run.evaluation import evaluate
from ..run.experiment import Batches, Experiment, Metrics, Objective, Recipe, describe_data
from ..run.training import prefixed
from .beijing import Observations, read_beijing

_WIDTH = 32
_FEATURES = 13
# Shares of the hours: of four years, the last is the test.
_TRAIN_END = 0.625
_VALIDATION_END = 0.75
_PICTURED_HOURS = 400
_POWERS = (0.5, 1.0, 1.5, 2.0, 3.0, 4.0)
_TYPICAL_PM25 = 50.0
_TYPICAL_WIND = 2.0
_TYPICAL_KM = 20.0


class Hours(NamedTuple):
    """Some hours as one graph. `pm25` and the masks are (hours, stations); `level` is (hours, 1)."""

    x: Tensor
    edges: dict[str, Tensor]
    pm25: Tensor
    visible: Tensor
    hidden: Tensor
    level: Tensor


def hide(pm25: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """In each hour, a random quarter of the stations that have a reading."""
    known = pm25.isfinite()
    ranks = torch.rand(pm25.shape, generator=generator).masked_fill(~known, 2).argsort(1).argsort(1)
    return ranks < known.sum(1, keepdim=True) // 4


def make_hours(
    positions: Tensor, pm25: Tensor, wind: Tensor, context: Tensor, hidden: Tensor | None = None
) -> Hours:
    """One complete graph of the stations for each hour, with a random quarter `hidden` by default.

    An edge's diffusion weight is the inverse square of its length. Its advection velocity is that weight
    times the wind along the edge, or zero against the wind.
    """
    hours, stations = pm25.shape
    hidden = hide(pm25) if hidden is None else hidden
    visible = pm25.isfinite() & ~hidden
    shown = torch.where(visible, pm25, 0)
    level = shown.sum(1, keepdim=True) / visible.sum(1, keepdim=True)
    readings = (visible * _contrast(shown, level), visible, (level / _TYPICAL_PM25).log1p().expand_as(pm25))
    x = torch.cat((torch.stack(readings, 2), wind / _TYPICAL_WIND, context), 2)

    senders, receivers = pairs = (1 - torch.eye(stations)).nonzero().T
    offsets = positions[receivers] - positions[senders]
    weight = offsets.norm(dim=1) ** -2
    weight = weight * (stations - 1) / weight.new_zeros(stations).index_add(0, receivers, weight)[receivers]
    along = ((wind[:, senders] + wind[:, receivers]) / 2 * nn.functional.normalize(offsets)).sum(2)
    edges = {
        "edge_index": (pairs[:, None] + stations * torch.arange(hours)[:, None]).flatten(1),
        "edge_weight": weight.repeat(hours),
        "edge_velocity": (weight * along.relu() / _TYPICAL_WIND).flatten(),
    }
    return Hours(x.flatten(0, 1), edges, pm25, visible, hidden, level)


def _contrast(pm25: Tensor, level: Tensor) -> Tensor:
    """Readings relative to the hour's mean `level`, at about unit scale. `_estimate` inverts it."""
    return (pm25 - level) / (level + _TYPICAL_PM25) * 4


def _estimate(model: nn.Module, batch: Hours) -> Tensor:
    contrast = model(batch.x, **batch.edges).view_as(batch.pm25)
    return batch.level + contrast * (batch.level + _TYPICAL_PM25) / 4


class InverseDistance(nn.Module):
    """The baseline: the visible readings' mean, weighted by distance to the minus `power`."""

    def __init__(self, positions: Tensor, power: float) -> None:
        super().__init__()
        self.power = power
        self.weights = torch.cdist(positions, positions).fill_diagonal_(math.inf) ** -power

    def forward(self, batch: Hours) -> Tensor:
        readings = torch.where(batch.visible, batch.pm25, 0)
        return readings @ self.weights / (batch.visible.float() @ self.weights)


class Interpolation(Objective):
    """Errors at the hidden stations, in µg/m³.

    The transport residual is that of the completed field c in c − 𝓛c + ∇c = s, where the source s is
    the one for which the measured field solves the equation.
    """

    headline = "rmse"
    higher_is_better = False

    def errors(self, model: nn.Module, batch: Hours) -> Tensor:
        """Shaped (hours, stations), and zero where a station is not hidden."""
        estimate = model(batch) if isinstance(model, InverseDistance) else _estimate(model, batch)
        if not model.training:
            estimate = estimate.relu()
        return torch.where(batch.hidden, estimate - batch.pm25.nan_to_num(), 0)

    def loss(self, model: nn.Module, batch: Hours) -> Tensor:
        return (self.errors(model, batch)[batch.hidden] / _TYPICAL_PM25).square().mean()

    def scores(self, model: nn.Module, batch: Hours) -> dict[str, Tensor]:
        errors = self.errors(model, batch).view(-1, 1)
        diffusion, advection = graph_convection_diffusion(errors, **batch.edges)
        hidden = errors[batch.hidden.flatten()]
        residual = errors - diffusion + advection
        return {"rmse": hidden.square(), "mae": hidden.abs(), "transport_residual": residual.square()}

    def summarise(self, means: Metrics) -> Metrics:
        return {name: value if name == "mae" else math.sqrt(value) for name, value in means.items()}


def _context(data: Observations) -> Tensor:
    """Position, weather, and the time of day and of year, at each station and hour."""
    phases = (data.times.hour.to_numpy() / 24, data.times.day_of_year.to_numpy() / 365.25)
    angles = 2 * math.pi * torch.stack([torch.tensor(phase).float() for phase in phases], 1)[:, None]
    parts = (data.positions / _TYPICAL_KM, data.weather.nan_to_num() / 15, angles.sin(), angles.cos())
    return torch.cat([part.expand(*data.pm25.shape, 2) for part in parts], 2)


def air_quality(request: Request) -> Iterator[Experiment]:
    """Train on the earliest hours and test on the latest, beside inverse-distance weighting."""
    assert request.data is not None
    data = read_beijing(request.data)
    usable = data.pm25.isfinite().sum(1) >= 4
    if (count := int(usable.sum())) < 8:
        raise TaskError(f"Expected at least 8 hours with PM2.5 at 4 stations in {request.data}; got {count}.")
    series = [part[usable] for part in (data.pm25, data.wind.nan_to_num(), _context(data))]
    series.append(hide(series[0], torch.Generator().manual_seed(0)))
    cuts = [int(count * _TRAIN_END), int(count * _VALIDATION_END)]
    train, validation, test = zip(*(part.tensor_split(cuts) for part in series), strict=True)
    batches = partial(Batches, transform=partial(make_hours, data.positions))
    validation_set = batches(*validation, size=512)
    test_set = batches(*test, size=512)
    objective = Interpolation()

    def baseline(_model: nn.Module) -> Metrics:
        candidates = [InverseDistance(data.positions, power) for power in _POWERS]
        best = min(candidates, key=lambda model: evaluate(model, objective, validation_set)["rmse"])
        scores = prefixed("inverse_distance_test_", evaluate(best, objective, test_set))
        return {**scores, "inverse_distance_power": best.power}

    def pictures(model: nn.Module) -> list[Parity]:
        every = max(1, len(test[0]) // _PICTURED_HOURS)
        hours = test_set.take(torch.arange(0, len(test[0]), every))
        true = hours.pm25[hours.hidden]
        errors = objective.errors(model, hours)[hours.hidden]
        return [
            Parity("Hidden stations, in hours from all over the test", true, true + errors, "PM2.5, µg/m³")
        ]

    sizes: dict[str, Any] = {"in_dim": _FEATURES, "state_dim": request.model.get("state_dim", _WIDTH)}
    transition = SILVAGraphConvectionDiffusion(
        **sizes, reaction_scale=0.2, diffusion_scale=0.3, advection_scale=0.1
    )
    for term in (transition.reaction, transition.diffusion, transition.advection):
        nn.utils.parametrizations.spectral_norm(term)  # Left free, they grow until solves are slow.
    yield Experiment(
        *build_family(request, **sizes, out_dim=1, transition=transition),
        objective,
        Recipe(epochs=6, learning_rate=1e-2, weight_decay=0.01),
        batches(*train[:3], size=64, shuffle=True),
        validation_set,
        test_set,
        describe_data(
            request.data,
            [len(part[0]) for part in (train, validation, test)],
            "hours in order of time; in each a random quarter of the stations is hidden",
            stations=data.stations,
            target="4 (PM2.5 - level) / (level + 50); level is the mean of the visible stations",
            missing_weather=0,
        ),
        baseline,
        pictures=pictures,
    )
