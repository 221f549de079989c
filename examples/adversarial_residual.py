"""Solve three differential equations with the adversarial loss and with the squared loss.

Prints each solution's mean squared error, as a median over five seeds.
"""

import math
import statistics

import torch
from torch import nn

from silva_networks import SILVAResidualDiscriminator, silva_adversarial_residual_loss


def slope(values, points, axis=0):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0][:, axis : axis + 1]


# Each problem builds its conditions into the trial solution, and returns it with its residual.
def decay(network, t):
    x = 1 + (1 - torch.exp(-t)) * network(t / 5 - 1)
    return x, slope(x, t) + x


def oscillator(network, t):
    ramp = 1 - torch.exp(-t)
    x = ramp + ramp**2 * network(t / 2 - 1.5)
    return x, slope(slope(x, t), t) + x


def heat(network, p):
    x, t = p[:, :1], p[:, 1:]
    free = network(torch.cat((2 * x - 1, 10 * t - 1), 1))
    u = torch.sin(math.pi * x) + 20 * x * (1 - x) * (1 - torch.exp(-t)) * free
    return u, (slope(u, p, 1) - slope(slope(u, p), p)) / 10


PROBLEMS = {
    decay: ([10.0], lambda t: torch.exp(-t)),
    oscillator: ([2 * math.pi], torch.sin),
    heat: ([1.0, 0.2], lambda p: torch.sin(math.pi * p[:, :1]) * torch.exp(-(math.pi**2) * p[:, 1:])),
}


def solve(problem, adversarial, seed, steps):
    torch.manual_seed(seed)
    extent, exact = PROBLEMS[problem]
    network = nn.Sequential(
        nn.Linear(len(extent), 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1)
    )
    judge = SILVAResidualDiscriminator(1, hidden_dim=16, depth=1)
    groups = [{"params": network.parameters(), "lr": 1e-2}, {"params": judge.parameters(), "lr": 5e-2}]
    optimizer = torch.optim.Adam(groups, betas=(0.5, 0.9) if adversarial else (0.9, 0.99), fused=True)
    schedule, noise = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1e-2 ** (1 / steps)), 0.0

    def points(count):
        return (torch.rand(count, len(extent)) * torch.tensor(extent)).requires_grad_()

    for _ in range(steps):
        residual = problem(network, points(100))[1]
        if adversarial:
            # The judge's slope is bounded, so the residual is magnified for it.
            losses = silva_adversarial_residual_loss(judge, 10 * residual, instance_noise=noise)
            loss, noise = (
                losses.generator + losses.discriminator,
                max(0.0, (losses.generator - losses.discriminator).item()),
            )
        else:
            loss = residual.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    test = points(1000)
    return (problem(network, test)[0] - exact(test)).square().mean().item()


def main(steps=1500, seeds=5):
    print("| problem | squared loss | adversarial loss |\n|---|---|---|")
    for problem in PROBLEMS:
        errors = [
            statistics.median(solve(problem, mode, seed, steps) for seed in range(seeds))
            for mode in (False, True)
        ]
        print(f"| {problem.__name__} | {errors[0]:.0e} | {errors[1]:.0e} |", flush=True)


if __name__ == "__main__":
    main()
