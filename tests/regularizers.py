import torch
from torch import nn


class Roughness(nn.Module):
    """A smooth, strictly convex penalty on an image, as a potential or as that potential's gradient."""

    def __init__(self, potential=True, strength=1.0):
        super().__init__()
        self.potential = potential
        self.strength, self.logits = strength, nn.Parameter(torch.zeros(2))

    def forward(self, x):
        edges, energy = self.strength * (0.5 + self.logits.sigmoid())
        jumps = x - x.roll(1, -1)
        if self.potential:
            return (edges * (1 + jumps**2).sqrt() + energy * (x - 1) ** 2 / 2).flatten(1).sum(1)
        slopes = edges * jumps / (1 + jumps**2).sqrt()
        return slopes - slopes.roll(-1, -1) + energy * (x - 1)
