import torch
from contract import Case
from denoisers import Denoiser

from silva_networks.families.diffusion.restoration import SILVASuperResolution

SMALL = {"in_channels": 1, "hidden_dim": 8, "heads": 2, "expansion": 1, "equilibrium_depth": 1}


def sampler(**options):
    schedule = {"alphas_cumprod": torch.linspace(0.95, 0.2, 10), "timesteps": [9, 5, 2, -1]}
    return lambda: {"denoiser": Denoiser(4), **schedule, **options}


CASES = [
    Case(
        "get",
        lambda: {**SMALL, "classes": 3, "state_scale": 0.1},
        lambda: [torch.randn(2, 1, 2, 4), torch.tensor([2, 0])],
        parts=("patch_embed", "injection_projection", "decoder"),
        call=lambda model, images, labels: model(images, labels=labels),
    ),
    Case("deq_ddim", sampler(), lambda: [torch.randn(3, 4)], certified=True, parts=("denoiser",)),
    Case(
        "deq_ddim",
        sampler(eta=0.7, degradation=SILVASuperResolution(2)),
        lambda: [torch.randn(2, 2, 2), torch.randn(2, 1, 1), torch.randn(2, 3, 2, 2)],
        "restoration",
        certified=True,
        call=lambda model, x, y, fresh: model(x, observation=y, step_noise=fresh.transpose(0, 1)),
    ),
]
