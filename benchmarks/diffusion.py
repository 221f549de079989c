"""A DDIM trajectory as a fixed point, against `silva-networks` and against sequential sampling."""

import copy
from itertools import pairwise

import torch
from harness import fastest, load_peer, peer_config, print_summary, print_table, race, relative_error
from torch import nn

import silva_networks as silva

LEVELS = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0)
CASES = [(10, 1), (10, 32), (25, 1), (25, 32), (50, 1), (50, 32)]  # Steps and batch.


class Digits(nn.Module):
    """The distillation task's teacher, briefly trained, as a predictor of noise for one class."""

    def __init__(self):
        from silva_networks.tasks.distill import train_teacher

        super().__init__()
        self.teacher = train_teacher(updates=400).denoiser

    def forward(self, x, t):
        level = LEVELS[t].to(x).view(-1, 1, 1, 1)
        return level.sqrt() * self.teacher(x, t, torch.full_like(t, 3)) + (1 - level).sqrt() * x


def sequential(denoiser, timesteps):
    levels = LEVELS[timesteps].tolist()

    def sample(x):
        for t, (a, b) in zip(timesteps, pairwise(levels), strict=False):
            epsilon = denoiser(x, torch.full((len(x),), t))
            x = (b / a) ** 0.5 * (x - (1 - a) ** 0.5 * epsilon) + (1 - b) ** 0.5 * epsilon
        return x

    return sample


def measure(denoiser, steps, batch, gradient):
    timesteps = torch.linspace(999, 0, steps + 1).round().long().tolist()
    noise = torch.randn(batch, 1, 8, 8)

    def runner(sample, noise=noise):
        @torch.set_grad_enabled(gradient)
        def run():
            x = noise.clone().requires_grad_(gradient)
            output = sample(x)
            return torch.autograd.grad(output.square().sum(), x) if gradient else [output]

        return run

    truth = runner(sequential(copy.deepcopy(denoiser).double(), timesteps), noise.double())()
    # Its sweeps advance one step each, so mixing them gains nothing and it needs `steps` of them.
    peer = load_peer("silva_networks").SILVADiffusionEquilibrium
    settings = {
        f"picard + {backward}": runner(
            peer(denoiser, LEVELS, timesteps, config=peer_config("picard", backward, 0, steps + 1))
        )
        for backward in (["unrolled", "picard"] if gradient else ["unrolled"])
    }
    best = fastest(settings, lambda result: relative_error(result, truth) < 1e-3)
    model = silva.SILVADiffusionEquilibrium(denoiser, LEVELS, timesteps)
    runs = runner(model), settings[best], runner(sequential(denoiser, timesteps))
    ours, its, plain = race(*runs, budget=0.5)
    with torch.no_grad():
        sizes = model(noise, return_result=True).sweep_sizes
    return its / ours, [
        steps,
        batch,
        *([best] if gradient else []),
        *(f"{1e3 * seconds:.1f}" for seconds in (ours, its, plain)),
        f"{its / ours:.1f}×",
        f"{plain / ours:.2f}×",
        f"{len(sizes)}, {sum(sizes) / steps:.1f}×",
        f"{relative_error(runs[0](), truth):.0e}",
    ]


def main():
    torch.manual_seed(0)
    denoiser = Digits()
    for gradient, title in (
        (False, "Diffusion sampling"),
        (True, "Diffusion sample and its gradient to the noise"),
    ):
        cases = [case for case in CASES if not gradient or case[0] <= 25]
        ratios, rows = zip(*(measure(denoiser, *case, gradient) for case in cases), strict=True)
        header = [
            "steps",
            "batch",
            *(["its setting"] if gradient else []),
            "ours, ms",
            "its ms",
            "sequential ms",
        ]
        header += ["ratio", "ratio to sequential", "our sweeps, and work over sequential", "our error"]
        print_table(title, header, rows)
        print_summary(ratios)
    print("\nA ratio to sequential under 1 means that sequential sampling is the faster.")


if __name__ == "__main__":
    main()
