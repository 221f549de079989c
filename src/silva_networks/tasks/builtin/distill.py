"""Distil a diffusion sampler of 8 × 8 digits into one solve of an equilibrium transformer."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...families.diffusion.model import SILVADiffusionEquilibrium
from ...families.transformer.model import silva_distillation_loss
from ...gradients.losses import jacobian_regularization
from ...solvers.config import SolverConfig
from ..catalog import Request, TaskError
from ..reports.pictures import Images
from ..run.constructor import build_family
from ..run.experiment import Batches, Experiment, Metrics, Objective, Recipe, describe_data
from .images import read_digits

_CLASSES = 10
_SIDE = 8
_LEVELS = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0)
_TIMESTEPS = [*range(950, -1, -50), -1]


class Teacher(nn.Module):
    """A residual perceptron that predicts a digit's diffusion velocity from its class and time."""

    def __init__(self, width: int = 192, depth: int = 2) -> None:
        super().__init__()
        self.pixels = nn.Linear(_SIDE**2, width)
        self.time = nn.Linear(32, width)
        self.label = nn.Embedding(_CLASSES, width)
        self.readout = nn.Linear(width, _SIDE**2)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )

    def forward(self, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        angles = t[:, None] * torch.logspace(-1, -3, 16, dtype=x.dtype)
        context = self.time(torch.cat((angles.sin(), angles.cos()), 1)) + self.label(labels)
        hidden = self.pixels(x.flatten(1))
        for block in self.blocks:
            hidden = hidden + block(hidden + context)
        return self.readout(hidden).view_as(x)


def train_teacher(updates: int) -> SILVADiffusionEquilibrium:
    """A 20-step sampler of scikit-learn's digits, from -1 to 1, whose condition is the label."""
    images, labels = read_digits()
    images = 2 * images - 1
    teacher = Teacher()
    optimizer = torch.optim.AdamW(teacher.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=updates)
    for _ in range(updates):
        rows = torch.randint(len(images), (256,))
        t = torch.randint(len(_LEVELS), (256,))
        clean = images[rows]
        level = _LEVELS[t].view(-1, 1, 1, 1)
        noise = torch.randn_like(clean)
        signal = level.sqrt()
        spread = (1 - level).sqrt()
        velocity = teacher(signal * clean + spread * noise, t, labels[rows])
        optimizer.zero_grad()
        F.mse_loss(velocity, signal * noise - spread * clean).backward()
        optimizer.step()
        schedule.step()
    teacher.requires_grad_(False).eval()
    return SILVADiffusionEquilibrium(teacher, _LEVELS, _TIMESTEPS, prediction="v_prediction", clip=1.0)


def _pairs(sampler: SILVADiffusionEquilibrium, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Noise, `labels` and the teacher's images, sampled step by step: quicker for a large batch."""
    noise = images = torch.randn(len(labels), 1, _SIDE, _SIDE)
    for t, t_next in pairwise(_TIMESTEPS):
        images = sampler.ddim_step(images, t, t_next, condition=labels)
    return noise, labels, images


class Distillation(Objective):
    """Batches of (noise, labels, the teacher's images). Errors are means over pixels."""

    headline = "absolute_error"
    higher_is_better = False

    def __init__(self, jacobian_weight: float) -> None:
        self.jacobian_weight = jacobian_weight

    def loss(self, model: Any, batch: Any) -> Tensor:
        noise, labels, images = batch
        result = model(noise, labels=labels, return_result=True)
        few = slice(8)  # The penalty is an estimate anyway, and its second derivative is expensive.
        args = (result.injection[few], model.class_embedding(labels[few]))
        penalty = jacobian_regularization(model.transition, result.state[few].detach(), args=args)
        return silva_distillation_loss(result.output, images) + self.jacobian_weight * penalty

    def scores(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        noise, labels, images = batch
        result = model(noise, labels=labels, return_result=True)
        return {**_errors(result.output, images), "residual": result.solver_result.sample_residuals}


def _student(request: Request) -> tuple[nn.Module, dict[str, Any]]:
    width = request.model.get("hidden_dim", 64)
    patch = request.model.get("patch_size", 4)
    if patch not in (1, 2, 4, 8):
        raise TaskError(f"patch_size must divide the images' side, {_SIDE}; got {patch}.")
    model, constructor = build_family(
        request,
        in_channels=1,
        patch_size=patch,
        hidden_dim=width,
        injection_depth=2,
        equilibrium_depth=1,
        classes=_CLASSES,
        # As in the paper. Without the norm, a large output needs a state that saturates its tanh.
        decoder=nn.Sequential(nn.LayerNorm(width), nn.Linear(width, patch**2)),
        config=SolverConfig(tol=1e-3, backward_tol=1e-2, derivative_order=1),
    )
    # Noise reaches the state only through attention, so each patch starts by attending to itself.
    with torch.no_grad():
        query, key, _ = model.get_parameter("injection_projection.weight").mul_(3).chunk(3)
        key.copy_(query)
    return model, constructor


def _errors(predicted: Tensor, images: Tensor) -> dict[str, Tensor]:
    gap = (predicted - images).flatten(1)
    return {"absolute_error": gap.abs().mean(1), "squared_error": gap.square().mean(1)}


def _baselines(train: tuple[Tensor, ...], test: tuple[Tensor, ...]) -> Metrics:
    """Test errors of the mean training image, and of the mean image of each class."""
    _, known_labels, known = train
    _, labels, images = test
    class_means = torch.stack([known[known_labels == label].mean(0) for label in range(_CLASSES)])
    return {
        f"{baseline}_test_{name}": float(values.mean())
        for baseline, guess in (("mean_image", known.mean(0)), ("class_mean", class_means[labels]))
        for name, values in _errors(guess, images).items()
    }


def _picture(model: nn.Module, noise: Tensor, labels: Tensor, images: Tensor) -> Images:
    def sheet(digits: Tensor) -> Tensor:
        """One image, dark on white, with a column for each class."""
        cells = F.pad(digits[:, 0], (1, 1, 1, 1), value=-1).unflatten(0, (-1, _CLASSES))
        return (1 - cells.transpose(1, 2).flatten(2).flatten(0, 1)[None, None]) / 2

    columns = {"teacher, 20 steps": sheet(images), "student, one solve": sheet(model(noise, labels=labels))}
    return Images("Digits from the same held-out noise", columns)


def distill(
    request: Request, teacher_updates: int = 3000, pairs: int = 20_000, held_out: int = 1000
) -> Iterator[Experiment]:
    """Train a teacher, sample `pairs` of noise and image from it, and fit the student to them."""
    student = _student(request)  # First, so that a bad setting does not wait for the teacher.
    sampler = train_teacher(teacher_updates)
    train, validation, test = (
        _pairs(sampler, torch.arange(count) % _CLASSES) for count in (pairs, held_out, held_out)
    )
    yield Experiment(
        *student,
        Distillation(jacobian_weight=0.1),
        Recipe(epochs=6, learning_rate=3e-3, weight_decay=0.01, gradient_clip=0.5),
        Batches(*train, size=64, shuffle=True),
        Batches(*validation, size=250),
        Batches(*test, size=250),
        describe_data(
            "a diffusion teacher trained on sklearn.datasets.load_digits",
            (pairs, held_out, held_out),
            "independent noise",
            shape=[1, _SIDE, _SIDE],
            range=[-1, 1],
        )
        | {"teacher": {"updates": teacher_updates, "timesteps": _TIMESTEPS}},
        extra_metrics=lambda _: _baselines(train, test),
        pictures=lambda model: [_picture(model, *(part[: 6 * _CLASSES] for part in test))],
    )
