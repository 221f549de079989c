"""Restore blurred, photon-limited photographs with one learned regulariser for every exposure."""

from __future__ import annotations

import math
from collections.abc import Iterator
from importlib import resources
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...families.poisson.model import SILVABurgMirrorTransition
from ...solvers.config import SolverConfig
from ..catalog import Request
from ..reports.pictures import Images
from ..run.constructor import build_family
from ..run.experiment import Batches, Experiment, Metrics, Objective, Recipe, describe_data

# Only colour files that are inside scikit-image's wheel; it downloads others on demand.
PHOTOGRAPHS = {
    "train": ("motorcycle_left.png", "motorcycle_right.png", "rocket.jpg", "ihc.png"),
    "validation": ("coffee.png",),
    "test": ("astronaut.png", "chelsea.png"),
}
EXPOSURES = (40, 60, 100)
_SIGMA = 1.2
_RADIUS = 4
_SIDE = 256
_PATCH = 32
_PATCHES = 120
_RICHARDSON_LUCY_STEPS = 40


class GaussianBlur:
    """A circular Gaussian blur, which is its own adjoint: a circulant matrix along each axis."""

    def __init__(self) -> None:
        self._matrices: dict[int, Tensor] = {}

    def __call__(self, images: Tensor) -> Tensor:
        down, across = (self._matrix(size).to(images) for size in images.shape[-2:])
        return down @ images @ across

    def _matrix(self, size: int) -> Tensor:
        if size not in self._matrices:
            offsets = torch.arange(-_RADIUS, _RADIUS + 1)
            taps = torch.softmax(-((offsets / _SIGMA) ** 2) / 2, 0)
            row = torch.zeros(size).index_add(0, offsets % size, taps)
            self._matrices[size] = row[(torch.arange(size)[:, None] - torch.arange(size)) % size]
        return self._matrices[size]


class FieldOfExperts(nn.Module):
    """R(x) = Σ wᵢ √(1 + (kᵢ ∗ x)²), for zero-mean filters kᵢ and x in photons.

    It is convex for any weights, so training cannot create a saddle point that slows the solve.
    """

    def __init__(self) -> None:
        super().__init__()
        # The filters start as cosines over colour, height and width, with room to grow to 5 × 5.
        order = torch.arange(3)
        cosines = F.normalize(torch.cos(math.pi * order[:, None] * (order + 0.5) / 3))
        filters = torch.kron(cosines, torch.kron(cosines, cosines)[1:]).view(24, 3, 3, 3)
        self.filters = nn.Parameter(F.pad(filters, [1] * 4))
        self.log_gains = nn.Parameter(torch.full((24, 1, 1, 1), -1.2))
        self.log_weights = nn.Parameter(torch.tensor([-3.7] * 8 + [-2.2] * 16))  # Brightness, then hue.

    def forward(self, photons: Tensor) -> Tensor:
        filters = (self.filters - self.filters.mean((2, 3), keepdim=True)) * self.log_gains.exp()
        padded = F.pad(photons, [filters.shape[-1] // 2] * 4, mode="circular")
        responses = F.conv2d(padded, filters)
        return (responses * responses + 1).sqrt().sum((2, 3)) @ self.log_weights.exp()


class Restoration(Objective):
    """PSNR, on batches of (counts, exposure, clean) with clean values from 0 to 1."""

    headline = "psnr"

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        counts, exposure, clean = batch
        # The circular blur gives a patch false edges, so its border is left out.
        error = F.pad(model(counts) / exposure - clean, [-_RADIUS] * 4)
        return error.square().flatten(1).mean(1).add(1e-4).log().mean()

    def scores(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        counts, exposure, clean = batch
        result = model(counts, return_result=True)
        ours = psnr(result.output / exposure, clean)
        baseline = psnr(richardson_lucy(counts, exposure, clean), clean)
        level = int(exposure.flatten()[0])
        return {
            "psnr": ours,
            "gain_db": ours - baseline,
            f"psnr_{level}": ours,
            f"gain_db_{level}": ours - baseline,
            "solver_residual": result.solver_result.sample_residuals,
        }


def psnr(images: Tensor, clean: Tensor) -> Tensor:
    """Each image's peak signal-to-noise ratio in dB, for values from 0 to 1."""
    return -10 * (images.clamp(0, 1) - clean).square().flatten(1).mean(1).log10()


def richardson_lucy(counts: Tensor, exposure: Tensor, clean: Tensor) -> Tensor:
    """The baseline: each image's Richardson-Lucy iterate nearest to `clean`, which flatters it."""
    blur = GaussianBlur()
    observed = counts / exposure
    image = best = observed.mean((2, 3), keepdim=True).expand_as(observed)
    for _ in range(_RICHARDSON_LUCY_STEPS):
        image = image * blur(observed / blur(image).clamp_min(1e-12))
        best = torch.where((psnr(image, clean) > psnr(best, clean)).view(-1, 1, 1, 1), image, best)
    return best


def _baselines(batches: list[tuple[Tensor, ...]]) -> Metrics:
    counts, exposure, clean = zip(*batches, strict=True)
    guesses = {
        "observed": map(torch.div, counts, exposure),
        "richardson_lucy": map(richardson_lucy, counts, exposure, clean),
    }
    return {
        f"{name}_test_psnr": float(psnr(torch.cat(list(images)), torch.cat(clean)).mean())
        for name, images in guesses.items()
    }


def _photograph(name: str) -> Tensor:
    """Shaped (3, height, width), from 0 to 1."""
    from skimage import io, util

    with resources.as_file(resources.files("skimage.data") / name) as path:
        pixels = util.img_as_float32(io.imread(path))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _observe(clean: Tensor, exposure: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, ...]:
    exposure = exposure.view(-1, 1, 1, 1)
    return torch.poisson(exposure * GaussianBlur()(clean), generator), exposure, clean


def _held_out(split: str, side: int) -> list[tuple[Tensor, ...]]:
    """The centre of each photograph, in one batch per exposure, with the same noise in every run."""
    images = [_photograph(name) for name in PHOTOGRAPHS[split]]
    clean = torch.stack([_crop(i, (i.shape[1] - side) // 2, (i.shape[2] - side) // 2, side) for i in images])
    generator = torch.Generator().manual_seed(0)
    return [_observe(clean, torch.tensor(float(exposure)), generator) for exposure in EXPOSURES]


def _crop(image: Tensor, top: int, left: int, side: int) -> Tensor:
    return image[:, top : top + side, left : left + side]


def _training_batches() -> Batches:
    images = [_photograph(name) for name in PHOTOGRAPHS["train"]]

    def patch(image: Tensor) -> Tensor:
        top, left = (int(torch.randint(size - _PATCH, ())) for size in image.shape[1:])
        turns = int(torch.randint(4, ()))
        return _crop(image, top, left, _PATCH).rot90(turns, (1, 2))

    def observed(rows: Tensor) -> tuple[Tensor, ...]:
        exposure = torch.tensor(EXPOSURES).float()[torch.randint(len(EXPOSURES), rows.shape)]
        return _observe(torch.stack([patch(images[row % len(images)]) for row in rows.tolist()]), exposure)

    return Batches(torch.arange(_PATCHES), size=len(images), transform=observed)


def _pictures(model: nn.Module) -> list[Images]:
    counts, exposure, clean = batch = _held_out("test", max(_SIDE // 4, _PATCH))[0]
    guesses = {"Richardson-Lucy": richardson_lucy(*batch), "restored": model(counts) / exposure}
    title = f"The centres of the test photographs, at exposure {EXPOSURES[0]}"
    return [Images(title, {"clean": clean, "observed": counts / exposure, **guesses})]


def deblur(request: Request) -> Iterator[Experiment]:
    """Train the regulariser on random patches, and test on the centres of other photographs."""
    blur = GaussianBlur()
    test = _held_out("test", _SIDE)
    transition = SILVABurgMirrorTransition(
        forward_operator=blur, adjoint_operator=blur, regularizer=FieldOfExperts()
    )
    config = SolverConfig(tol=2e-4, backward_tol=1e-2)
    yield Experiment(
        *build_family(request, transition=transition, config=config),
        Restoration(),
        Recipe(epochs=4, learning_rate=2e-2),
        _training_batches(),
        _held_out("validation", _SIDE // 2),
        test,
        describe_data(
            "scikit-image's bundled photographs",
            PHOTOGRAPHS.values(),
            "by photograph",
            blur_sigma=_SIGMA,
            exposures=EXPOSURES,
            test_side=_SIDE,
        ),
        lambda _: _baselines(test),
        pictures=_pictures,
    )
