"""Removes a known camera shake with a learnt prior, as the fixed point of a step that lowers an energy.

    python examples/deblurring.py --data ROOT

`ROOT/photos/train` and `ROOT/photos/BSD68` hold grey PNG files. The same step is also trained as an unrolled
network, and total variation is tuned, on the same data.
"""

import argparse
import json
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.fft import irfft2, rfft2
from torch.nn import functional as F

from silva_networks import DEQLayer, SolverConfig

NOISE = 0.02
CROP = 48
BATCH = 4
UNROLLED_DEPTH = 20
TV_WEIGHTS = (0.0016, 0.002, 0.0024, 0.0028, 0.0034)
# A stochastic gradient needs only rough solves.
TRAINING = SolverConfig(
    "anderson", 24, 5e-3, backward_max_iter=12, backward_tol=0.1, on_failure="ignore", derivative_order=1
)
ANDERSON = SolverConfig("anderson", max_iter=500, tol=3e-3)
PLAIN = SolverConfig("picard", max_iter=500, tol=3e-3)


def blur_spectrum(size):
    """The Fourier transform of a wavy streak, 12 pixels long."""
    along = torch.linspace(-1, 1, 200)
    pixels = torch.arange(-7, 8)[:, None]
    rows = (1 - (pixels - 4 * (2.5 * (along + 1)).sin()).abs()).relu()
    columns = (1 - (pixels - 6 * along).abs()).relu()
    kernel = F.pad(rows @ columns.T / len(along), (0, size[1] - 15, 0, size[0] - 15))
    return rfft2(kernel.roll((-7, -7), (0, 1)))


def degrade(images):
    size = images.shape[-2:]
    return irfft2(rfft2(images) * blur_spectrum(size), size) + NOISE * torch.randn_like(images)


class Cell(nn.Module):
    """One step on ½‖Ax − y‖² + Σₖ log(1 + sₖ Σᵢ Mₖᵢ (wᵢ ∗ x)²) / 2sₖ: the blur A, and a field of experts.

    The columns of M sum to 1, so the quadratic with Hessian AᵀA + WᵀW lies above that energy. The step
    minimises it exactly in the Fourier domain, and so always goes down. The state is the image's spectrum.
    """

    def __init__(self, channels=12):
        super().__init__()
        window = torch.signal.windows.gaussian(5)
        self.filters = nn.Parameter(0.1 * torch.randn(channels, 1, 5, 5) * window * window[:, None])
        self.shares = nn.Parameter(torch.zeros(channels, 1, 1, 1))
        self.mixing = nn.Parameter(0.6 * torch.eye(channels))
        self.sharpness = nn.Parameter(torch.zeros(channels, 1))
        self.calls = 0

    def prepare(self, blurred):
        """All that does not depend on the state. The factors set how fast each weight learns."""
        size = blurred.shape[-2:]
        filters = F.normalize(self.filters - self.filters.mean((2, 3), True), dim=(2, 3))
        filters = 0.8 * (6 * self.shares).softmax(0).sqrt() * filters
        mixing = (5 * self.mixing).softmax(0)
        pooling = 3e4 * (3 * self.sharpness).exp() * mixing
        blur = blur_spectrum(size)
        curvature = blur.abs().square() + torch.view_as_real(rfft2(filters, size)).square().sum((0, 1, 4))
        rate = 1.8 / curvature  # Any factor under 2 still goes down.
        target = rate * blur.conj() * rfft2(blurred)
        return target, 1 - rate * blur.abs().square(), rate, filters, pooling, mixing, size

    def forward(self, z, target, kept, rate, filters, pooling, mixing, size):
        self.calls += 1
        channels = len(filters)
        # On a CPU, depthwise convolutions with the channels last are several times faster than plain ones.
        image = F.pad(irfft2(z, size), (4, 4, 4, 4), "circular").expand(-1, channels, -1, -1)
        image = image.contiguous(memory_format=torch.channels_last)
        responses = F.conv2d(image, filters, groups=channels).movedim(1, 3)
        weights = (1 + responses.square() @ pooling.T).reciprocal() @ mixing
        slope = F.conv2d((weights * responses).movedim(3, 1), filters.flip(2, 3), groups=channels)
        return kept * z + target - rate * rfft2(slope.sum(1, True))


class Deblurrer(nn.Module):
    """The cell's fixed point, or with a `depth`, that many of its steps."""

    def __init__(self, depth=None):
        super().__init__()
        self.cell = Cell()
        self.layer = DEQLayer(self.cell, TRAINING, batch_dims=1)
        self.depth = depth
        self.converged = []

    def forward(self, blurred, config=None):
        z = rfft2(blurred)
        args = self.cell.prepare(blurred)
        if self.depth is None:
            result = self.layer(z, *args, config=config, return_result=True)
            self.converged.append(result.converged)
            return irfft2(result.z, blurred.shape[-2:])
        for _ in range(self.depth):
            z = self.cell(z, *args)
        return irfft2(z, blurred.shape[-2:])


def total_variation(blurred, weight, steps=40):
    """Minimises ½‖Ax − y‖² + weight · Σ‖∇x‖ by ADMM."""
    size = blurred.shape[-2:]
    blur = blur_spectrum(size)
    differences = rfft2(torch.tensor([[[1.0, -1], [0, 0]], [[1, 0], [-1, 0]]]), size)
    penalty = 20 * weight
    curvature = blur.abs().square() + penalty * differences.abs().square().sum(0)
    target = blur.conj() * rfft2(blurred)
    x = blurred
    dual = 0
    for _ in range(steps):
        edges = torch.cat((x - x.roll(1, 3), x - x.roll(1, 2)), 1) + dual
        dual = edges * (weight / penalty * edges.square().sum(1, True).rsqrt()).clamp_max(1)
        across, down = (edges - 2 * dual).split(1, 1)
        pull = across - across.roll(-1, 3) + down - down.roll(-1, 2)
        x = irfft2((target + penalty * rfft2(pull)) / curvature, size)
    return x


def psnr(restored, images):
    return -10 * (restored - images).square().mean((1, 2, 3)).log10().mean()


def backpropagate(model, images):
    corners = torch.randint(images.shape[-1] - CROP + 1, (BATCH, 2))
    chosen = zip(torch.randint(len(images), (BATCH,)), corners, strict=True)
    crops = torch.stack([images[i, :, top : top + CROP, left : left + CROP] for i, (top, left) in chosen])
    model.zero_grad()
    (-psnr(model(degrade(crops)), crops)).backward()


def train(name, model, images, validation, minutes):
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99))
    updates = 0
    spent = 0
    for quarter in range(1, 5):
        began = time.thread_time() - spent
        while (spent := time.thread_time() - began) < 15 * quarter * minutes:
            optimizer.param_groups[0]["lr"] = 0.02 * (1 - spent / (60 * minutes))
            backpropagate(model, images)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            updates += 1
        print(f"{name}: {updates} updates, {score(model, validation):.2f} dB on validation", flush=True)
    return model


def peak_megabytes(model, images):
    """Of the tensors in one training step."""
    with torch.profiler.profile(profile_memory=True) as profile:
        backpropagate(model, images)
    events = sorted(profile.events(), key=lambda event: event.time_range.end)
    return torch.tensor([event.self_cpu_memory_usage for event in events]).cumsum(0).max().item() / 1e6


@torch.no_grad()
def score(restore, pairs):
    return sum(psnr(restore(blurred).clamp(0, 1), image).item() for blurred, image in pairs) / len(pairs)


def measure(name, model, pairs, config=None):
    print(f"testing {name} on {len(pairs)} images", flush=True)
    model.cell.calls = 0
    model.converged = []
    figures = {"score": score(lambda blurred: model(blurred, config), pairs)}
    figures["evaluations"] = model.cell.calls / len(pairs)
    return figures | ({"converged": sum(model.converged) / len(pairs)} if config else {})


@torch.no_grad()
def draw(methods, blurred, image, path):
    figure, panels = plt.subplots(1, len(methods) + 1, figsize=(11, 3), layout="constrained")
    shown = {name: restore(blurred).clamp(0, 1) for name, restore in methods.items()}
    titles = [f"{name}, {psnr(x, image):.1f} dB" for name, x in shown.items()]
    top, left = (max(0, length // 2 - 100) for length in image.shape[-2:])
    for axes, title, x in zip(panels, [*titles, "original"], [*shown.values(), image], strict=True):
        axes.imshow(x[0, 0, top : top + 200, left : left + 200], "gray", vmin=0, vmax=1)
        axes.set_title(title)
        axes.axis("off")
    figure.savefig(path, dpi=90)


def read(folder):
    paths = sorted(folder.glob("*.png"))
    if not paths:
        raise SystemExit(f"Expected grey PNG files in {folder}; check --data.")
    return [torch.from_numpy(plt.imread(path))[None, None] for path in paths]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds photos/")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=1.25, help="each model's training time")
    parser.add_argument("--picture", default="deblurring.png")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)  # So that this thread's time is all the time.
    torch.manual_seed(options.seed)
    photos = read(options.data / "photos" / "train")
    held_out = 1 + len(photos) // 13
    images = torch.cat(photos[:-held_out])
    validation = [(degrade(image), image) for image in photos[-held_out:]]
    pairs = [(degrade(image), image) for image in read(options.data / "photos" / "BSD68")]

    torch.manual_seed(options.seed)
    ours = train("equilibrium", Deblurrer(), images, validation, options.minutes)
    torch.manual_seed(options.seed)
    unrolled = train("unrolled", Deblurrer(UNROLLED_DEPTH), images, validation, options.minutes)
    weight = max(TV_WEIGHTS, key=lambda weight: score(lambda y: total_variation(y, weight), validation))

    results = {
        "ours": measure("the equilibrium", ours, pairs, ANDERSON),
        "plain_iteration": measure("plain iteration", ours, pairs, PLAIN),
        "unrolled": measure("the unrolled network", unrolled, pairs),
        "total_variation": {"score": score(lambda y: total_variation(y, weight), pairs), "weight": weight},
        "blurred": {"score": score(torch.clone, pairs)},
    }
    results["ours"]["peak_mb"] = peak_megabytes(ours, images)
    results["baseline"] = {
        "score": results["unrolled"]["score"],
        "evaluations": results["plain_iteration"]["evaluations"],
        "peak_mb": peak_megabytes(unrolled, images),
    }
    methods = {
        "blurred": torch.clone,
        "total variation": lambda y: total_variation(y, weight),
        "equilibrium": lambda y: ours(y, ANDERSON),
    }
    draw(methods, *pairs[0], options.picture)
    print(json.dumps(results))
    return results


if __name__ == "__main__":
    main()
