"""A Poisson training step with the same regulariser, against the fastest setting of `silva-networks`."""

import copy

import torch
from harness import load_peer, peer_config
from torch import nn
from torch.nn import functional as F
from transitions import duel, print_duels

import silva_networks as silva

# Plain steps of 0.25 diverge here.
SETTINGS = [(0.25, "anderson", "anderson"), *((size, "picard", "unrolled") for size in (0.2, 0.15, 0.1))]
SIZES = ((4, 32, 16), (2, 64, 16))  # Batch, side, filters.


class RidgeGradient(nn.Module):
    """The gradient of the convex potential Σ log cosh(k ∗ x)."""

    def __init__(self, filters):
        super().__init__()
        self.filters = nn.Parameter(0.4 * torch.randn(filters, 1, 5, 5) / filters**0.5)

    def forward(self, x):
        filters = self.filters - self.filters.mean((2, 3), keepdim=True)
        return F.conv_transpose2d(F.conv2d(x, filters).tanh(), filters)


def stepper(library, regularizer, data, config=None, **options):
    blur, dtype = silva.periodic_blur, regularizer.filters.dtype
    transition = library.SILVABurgMirrorTransition(
        forward_operator=blur, adjoint_operator=blur, regularizer_gradient=regularizer, **options
    )
    model = library.SILVAPoissonMirrorEquilibrium(transition=transition, config=config)

    def step():
        output = model(data.observation.to(dtype))
        return output.detach(), torch.autograd.grad(
            F.mse_loss(output, data.clean.to(dtype)), regularizer.filters
        )

    return step


def measure(batch, side, filters):
    torch.manual_seed(0)
    peer, regularizer = load_peer("silva_networks"), RidgeGradient(filters)
    data = silva.make_poisson_inverse_dataset(samples=batch, height=side, width=side)
    ours, truth = (
        stepper(silva, regularizer, data),
        stepper(silva, copy.deepcopy(regularizer).double(), data)()[1],
    )
    settings = {
        f"step {size}, {solver} + {backward}": stepper(
            peer, regularizer, data, peer_config(solver, backward, budget=300), step_size=size
        )
        for size, solver, backward in SETTINGS
    }
    # Its small fixed step meets the tolerance far from the solution, so it is allowed a large error.
    return duel(f"{batch} × {side}², {filters} filters", ours, settings, truth, 5e-2)


def main():
    print_duels("Poisson", [measure(*size) for size in SIZES])


if __name__ == "__main__":
    main()
