"""One small cell learns the parity of each prefix of 16 bits, and then solves longer strings by iterating
for longer. Run it to draw the README's picture.
"""

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.nn import functional as F

from silva_networks import DEQLayer, SolverConfig

LENGTH = 96
STEPS = 60


class Cell(nn.Module):
    """Sees two bits to either side, so the answer must travel along the string."""

    def __init__(self, channels):
        super().__init__()
        self.first = nn.Conv1d(channels, channels, 3, padding=1)
        self.second = nn.Conv1d(channels, channels, 3, padding=1)

    def forward(self, z, x):
        return torch.tanh(self.second(F.relu(self.first(z) + x)))


class Parity(nn.Module):
    def __init__(self, channels=32):
        super().__init__()
        self.embed = nn.Conv1d(1, channels, 3, padding=1)
        self.layer = DEQLayer(Cell(channels), SolverConfig.for_training())
        self.head = nn.Conv1d(channels, 2, 1)

    def forward(self, bits, config=None):
        x = self.embed(2.0 * bits[:, None] - 1)
        return self.head(self.layer(torch.zeros_like(x), x, config=config))


def strings(count, length):
    bits = torch.randint(2, (count, length))
    return bits, bits.cumsum(1) % 2


def train(updates=400):
    torch.manual_seed(0)
    model = Parity()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(updates):
        bits, parities = strings(32, 16)
        optimizer.zero_grad()
        F.cross_entropy(model(bits), parities).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def right_answers(model, count, config=None):
    """The share of long strings that the model gets right, at each position."""
    bits, parities = strings(count, LENGTH)
    return (model(bits, config).argmax(1) == parities).float().mean(0)


def draw(model, path):
    budgets = [SolverConfig("picard", steps, on_failure="ignore") for steps in range(1, STEPS + 1)]
    right = torch.stack([right_answers(model, 100, budget) for budget in budgets])
    figure, axes = plt.subplots(figsize=(7.5, 2.6), layout="constrained")
    shown = axes.imshow(right, "Blues", vmin=0.5, aspect="auto", origin="lower", extent=(0, LENGTH, 0, STEPS))
    axes.axvline(16, color="darkorange")
    axes.text(17.5, STEPS - 7, "the length that it was trained on", color="darkorange")
    axes.set(xlabel="position in the string", ylabel="steps", title="The same cell, iterated for longer")
    figure.colorbar(shown, label="share of right answers")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    trained = train()
    draw(trained, "depth_on_demand.png")
    print(f"{right_answers(trained, 200).mean():.1%} right on strings of {LENGTH} bits")
