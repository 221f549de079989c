import torch
from torch import nn


class Denoiser(nn.Module):
    """An untrained network that mixes all of a sample's values with its time and condition."""

    def __init__(self, size, middle=None):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(size + 1, 6), middle or nn.Identity(), nn.Tanh(), nn.Linear(6, size)
        )

    def forward(self, x, t, condition=None):
        assert t.shape == (len(x),)
        assert t.dtype == torch.long
        time = t.to(x.dtype).cos() + (0 if condition is None else condition)
        return self.layers(torch.cat((x.flatten(1), time[:, None]), 1)).view_as(x)
