"""Darcy flow: learn pressure from permeability at 16², and test at 16² and on the unseen 32² grid."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..catalog import Request, TaskError
from ..reports.pictures import Fields
from ..run.evaluation import evaluate
from ..run.experiment import Batches, Experiment, Metrics, describe_data
from .field_recipe import FieldObjective, build_field_model, field_recipe


class Pressure(nn.Module):
    """An equilibrium's output, times a bubble that is zero on the boundary of the unit square."""

    def __init__(self, equilibrium: nn.Module) -> None:
        super().__init__()
        self.equilibrium = equilibrium

    def forward(self, permeability: Tensor, return_result: bool = False) -> Any:
        result = self.equilibrium(permeability, return_result=True)
        down, across = (torch.arange(size).to(permeability) / size for size in permeability.shape[2:])
        result.output = result.output * 16 * torch.outer(down * (1 - down), across * (1 - across))
        return result if return_result else result.output


class RelativeError(FieldObjective):
    """‖û − u‖₂ / ‖u‖₂, in training and in testing."""

    def sample_losses(self, predicted: Tensor, truth: Tensor) -> Tensor:
        return _relative_l2(predicted, truth)

    def scores(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        result = model(batch[0], return_result=True)
        return {
            "relative_l2": _relative_l2(result.output, batch[1]),
            "solver_residual": result.solver_result.sample_residuals,
        }


def _relative_l2(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction - target).flatten(1).norm(dim=1) / target.flatten(1).norm(dim=1)


def _read(root: Path, name: str) -> tuple[Tensor, Tensor]:
    """The two materials as ±1, and the pressure."""
    path = root / "darcy" / f"darcy_{name}.pt"
    if not path.is_file():
        raise TaskError(f"{path} is missing. --data must hold NeuralOperator's small Darcy set, in darcy.")
    wanted = f"{path} must hold a dict of tensors x and y, both shaped (samples, height, width)"
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError) as error:
        raise TaskError(f"{wanted}; it could not be read as plain tensors. Fetch it again.") from error
    x, y = (content.get(key) if isinstance(content, dict) else None for key in "xy")
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.ndim == 3 and x.shape == y.shape):
        raise TaskError(f"{wanted}; got {getattr(x, 'shape', x)} and {getattr(y, 'shape', y)}.")
    if len(x) < 2 or not ((x == 0) | (x == 1)).all():
        raise TaskError(f"{path} must hold at least two samples, with x marking the materials as 0 and 1.")
    return 2 * x[:, None].float() - 1, y[:, None].float()


def random_symmetry(permeability: Tensor, pressure: Tensor) -> tuple[Tensor, Tensor]:
    """One of the square's eight symmetries. Row 0 is on the boundary and its mirror image is not
    stored, so a reflection keeps that row's pressure and borrows the next row's material."""
    for axis in (2, 3):
        if torch.rand(()) < 0.5:
            mirror = torch.arange(pressure.shape[axis], 0, -1)
            permeability = permeability.index_select(axis, mirror.clamp_max(len(mirror) - 1))
            pressure = pressure.index_select(axis, mirror % len(mirror))
    return (permeability.mT, pressure.mT) if torch.rand(()) < 0.5 else (permeability, pressure)


def darcy(request: Request) -> Iterator[Experiment]:
    """NeuralOperator's small Darcy set, with the square's symmetries as augmentation."""
    assert request.data is not None
    x, y = _read(request.data, "train_16")
    test = _read(request.data, "test_16")
    fine = _read(request.data, "test_32")
    cut = len(x) - max(1, len(x) // 10)
    modes: dict[str, Any] = {} if "modes" in request.model else {"modes_height": 6, "modes_width": 6}
    equilibrium, constructor = build_field_model(request, in_channels=1, out_channels=1, **modes)
    objective = RelativeError(equilibrium)

    def extra_metrics(model: nn.Module) -> Metrics:
        """The scores on the fine grid, and the baseline: the training set's mean pressure."""
        scores = evaluate(model, objective, Batches(*fine, size=50))
        baseline = {"mean_test_relative_l2": float(_relative_l2(y[:cut].mean(0), test[1]).mean())}
        return {f"test_{name}_32": value for name, value in scores.items()} | baseline

    def pictures(model: nn.Module) -> list[Fields]:
        return [
            Fields(f"Pressure from permeability, on the {name}", u[:2], model(a[:2]), a[:2])
            for name, (a, u) in (("training grid", test), ("unseen finer grid", fine))
        ]

    yield Experiment(
        Pressure(equilibrium),
        constructor,
        objective,
        field_recipe(epochs=20),
        Batches(x[:cut], y[:cut], size=16, shuffle=True, transform=random_symmetry),
        Batches(x[cut:], y[cut:], size=50),
        Batches(*test, size=50),
        describe_data(
            request.data,
            (cut, len(x) - cut, len(test[0])),
            "the last tenth of the training file validates",
            materials=[-1, 1],
            training_symmetries=8,
        ),
        extra_metrics,
        pictures=pictures,
    )
