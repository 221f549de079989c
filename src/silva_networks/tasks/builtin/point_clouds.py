"""MNIST digits as sets of points: classification, and completion of a partly hidden digit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...families.distributional.measures import distributional_discrepancy
from ...families.distributional.model import SILVADistributionalTransition
from ..catalog import Request
from ..reports.pictures import Confusion, Picture, PointClouds
from ..run.constructor import build_family
from ..run.experiment import Batches, Experiment, Objective, Recipe, describe_data
from .idx import split_mnist
from .images import mnist_baseline

_ADDED = 12  # Free particles, which the completion moves into the hole.
_HIDDEN_SHARE = 0.25
_COMPLETED_PER_BATCH = 16


def to_clouds(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inked pixels on a checkerboard, as points of about unit spread, with their mask."""
    places = torch.cartesian_prod(torch.arange(28), torch.arange(28))
    even = places.sum(1) % 2 == 0
    ink = images.flatten(1)[:, even].float()
    inked = ink >= ink.amax(1, keepdim=True) / 2
    order = inked.byte().argsort(dim=1, descending=True, stable=True)[:, : int(inked.sum(1).max())]
    return ((places[even] - 13.5) / 6)[order], inked.gather(1, order), labels


def _observed(points: Tensor, mask: Tensor, seeds: Tensor | None = None) -> Tensor:
    """`mask` with a hole around one point of each cloud: the one that `seeds` picks, or a fixed one."""
    if seeds is None:
        seeds = 37 * torch.arange(len(points))
    counts = mask.sum(1, keepdim=True)
    centres = points[torch.arange(len(points)), seeds.to(counts) % counts[:, 0]]
    distances = (points - centres[:, None]).norm(dim=2).masked_fill(~mask, torch.inf)
    return mask & (distances.argsort(1).argsort(1) >= (_HIDDEN_SHARE * counts).long())


class CloudModels(nn.Module):
    """Two distributional equilibria: one summarises a cloud, and the other's state is the cloud.
    The request's settings are for the first."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        width = request.model.get("latent_dim", 32)
        heads = request.model.get("heads", 4)
        summarise = SILVADistributionalTransition(2, width, heads=heads, hidden_dim=2 * width)
        self.summary, self.constructor = build_family(
            request,
            input_dim=2,
            latent_dim=width,
            particles=6,
            transition=summarise,
            max_iter=2,
            step_size=4.0,
        )
        self.readout = nn.Linear(width, 10)
        complete = SILVADistributionalTransition(2, 2, heads=2, hidden_dim=32)
        self.completion: Any = build_family(
            replace(request, model={}),
            input_dim=2,
            latent_dim=2,
            particles=_ADDED,
            transition=complete,
            max_iter=4,
        )[0]

    def forward(self, points: Tensor, mask: Tensor) -> Tensor:
        result = self.summary(points, context_mask=mask, return_result=True)
        return self.readout(result.transformed_state.amax(1))

    def complete(self, points: Tensor, observed: Tensor) -> tuple[Any, Tensor]:
        """The result, whose state is the observed points and then the added ones, and its mask."""
        points = points * observed[..., None]
        start = torch.cat((points, self.completion.initial.expand(len(points), -1, -1)), 1)
        used = F.pad(observed, (0, _ADDED), value=True)
        fixed = F.pad(observed, (0, _ADDED))
        result = self.completion(
            points, z0=start, context_mask=observed, latent_mask=used, fixed_mask=fixed, return_result=True
        )
        return result, used


class CloudObjective(Objective):
    """Cross-entropy, plus the energy distance from a completed cloud to the whole one."""

    def loss(self, model: Any, batch: Any) -> Tensor:
        points, mask = (part[:_COMPLETED_PER_BATCH] for part in batch[:2])
        result, used = model.complete(points, _observed(points, mask, torch.randint(1000, (len(points),))))
        gap = distributional_discrepancy(result.transformed_state, points, left_mask=used, right_mask=mask)
        return super().loss(model, batch) + gap

    def scores(self, model: Any, batch: Any) -> dict[str, Tensor]:
        points, mask = (part[:_COMPLETED_PER_BATCH] for part in batch[:2])
        observed = _observed(points, mask)
        result, used = model.complete(points, observed)

        def gap(cloud: Tensor, cloud_mask: Tensor) -> Tensor:
            return distributional_discrepancy(
                cloud, points, left_mask=cloud_mask, right_mask=mask, reduction="none"
            )

        return {
            **super().scores(model, batch),
            "completed_energy_distance": gap(result.state, used),
            "partial_energy_distance": gap(points, observed),
            "observed_points_moved": (result.state[:, :-_ADDED] != points).any(2)[observed],
        }


def _pictures(model: Any, images: Tensor, labels: Tensor) -> list[Picture]:
    points, mask, _ = to_clouds(images, labels)
    predicted = model(points, mask).argmax(1)
    points = points[:3]
    mask = mask[:3]
    observed = _observed(points, mask)
    result, used = model.complete(points, observed)
    clouds = {"whole": (points, mask), "observed": (points, observed), "completed": (result.state, used)}
    columns = {
        name: [cloud[kept] for cloud, kept in zip(*pair, strict=True)] for name, pair in clouds.items()
    }
    return [
        Confusion("The start of the test set", labels, predicted),
        PointClouds("Completion of partly hidden digits", columns),
    ]


def point_clouds(request: Request) -> Iterator[Experiment]:
    """Train the classifier and the completion together, for one epoch."""
    assert request.data is not None
    train, validation, test = split_mnist(request.data, validate_one_in=20)
    model = CloudModels(request)
    experiment = Experiment(
        model,
        model.constructor,
        CloudObjective(),
        Recipe(epochs=1, learning_rate=4e-3, weight_decay=0.01),
        Batches(*train, size=64, shuffle=True, transform=to_clouds),
        Batches(*validation, size=128, transform=to_clouds),
        Batches(*test, size=128, transform=to_clouds),
        describe_data(
            request.data,
            [len(part[0]) for part in (train, validation, test)],
            "the last twentieth of the training file validates",
            points="pixels of at least half the image's peak, on a checkerboard",
            centre=13.5,
            divide_by=6,
        ),
        lambda _: mnist_baseline(experiment, train, validation, test),
        pictures=lambda model: _pictures(model, *(part[:500] for part in test)),
    )
    yield experiment
