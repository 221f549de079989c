"""Six cells that nothing constrains, each with its data and the validation score that it must reach."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.sparse.csgraph import dijkstra
from store import CACHE, cached
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import TUDataset
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import to_scipy_sparse_matrix

from silva_networks.tasks.builtin.idx import read_mnist

DATA = Path(os.environ.get("SILVA_DATA", CACHE / "data"))
VALIDATION_SIZE = 512
_FARTHEST = 6  # Nodes this many hops from the marked one, or more, share a class.


class ResidualCell(nn.Module):
    """The usual tutorial cell: two convolutions and three GroupNorms."""

    def __init__(self, channels):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2))
        self.norms = nn.ModuleList(nn.GroupNorm(4, channels) for _ in range(3))

    def forward(self, z, x):
        hidden = self.norms[0](F.relu(self.convs[0](z)))
        return self.norms[2](F.relu(z + self.norms[1](x + self.convs[1](hidden))))


class TransformerCell(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)

    def forward(self, z, x):
        return self.layer(z + x)


class StringCell(nn.Module):
    """A step carries information two places along the string."""

    def __init__(self, channels):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, z, x):
        return torch.tanh(self.convs[1](F.relu(self.convs[0](z) + x)))


class GraphCell(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = SAGEConv(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, z, x, edge_index):
        return self.norm(F.relu(self.conv(z, edge_index) + x))


class TwoScaleCell(nn.Module):
    """A fine and a coarse feature map that exchange information at every step."""

    def __init__(self, fine, coarse):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for width in (fine, coarse))
        self.norms = nn.ModuleList(nn.GroupNorm(4, width) for width in (fine, coarse, fine, coarse))
        self.down = nn.Conv2d(fine, coarse, 2, stride=2)
        self.up = nn.Sequential(nn.Conv2d(coarse, fine, 1), nn.Upsample(scale_factor=2))

    def forward(self, z, x):
        fine = F.relu(z[0] + self.norms[0](self.convs[0](z[0]) + x))
        coarse = F.relu(z[1] + self.norms[1](self.convs[1](z[1])))
        return self.norms[2](fine + self.up(coarse)), self.norms[3](coarse + self.down(fine))


class Network(nn.Module):
    """An input layer, a cell and a head. Whoever trains it finds the cell's equilibrium."""

    def __init__(self, stem, cell, head):
        super().__init__()
        self.stem = stem
        self.cell = cell
        self.head = head

    def problem(self, inputs):
        """The start, the cell's other arguments, and each row's sample if the rows are not the samples."""
        x = self.stem(inputs)
        return torch.zeros_like(x), (x,), None

    def logits(self, z):
        return self.head(z)


class GraphNetwork(Network):
    def problem(self, inputs):
        x = self.stem(inputs.x)
        return torch.zeros_like(x), (x, inputs.edge_index), inputs.batch


class TwoScaleNetwork(Network):
    def problem(self, inputs):
        x = self.stem(inputs)
        coarse = x.new_zeros(len(x), self.cell.down.out_channels, x.shape[2] // 2, x.shape[3] // 2)
        return (torch.zeros_like(x), coarse), (x,), None

    def logits(self, z):
        return self.head(z[1])


class Patches(nn.Module):
    """An MNIST image as 16 tokens with learnt positions."""

    def __init__(self, width):
        super().__init__()
        self.embed = nn.Conv2d(1, width, 7, stride=7)
        self.positions = nn.Parameter(torch.randn(16, width))

    def forward(self, images):
        return self.embed(images).flatten(2).mT.contiguous() + self.positions


def _flat_head(features):
    return nn.Sequential(nn.Flatten(), nn.Linear(features, 10))


def _convolutional(colours, channels, side):
    stem = nn.Conv2d(colours, channels, 4, stride=4)
    return Network(stem, ResidualCell(channels), _flat_head(channels * side**2))


def _transformer(width=32):
    return Network(Patches(width), TransformerCell(width), _flat_head(16 * width))


def _parity(channels=32):
    return Network(nn.Conv1d(1, channels, 3, padding=1), StringCell(channels), nn.Conv1d(channels, 2, 1))


def _graph(width=48):
    return GraphNetwork(nn.Linear(4, width), GraphCell(width), nn.Linear(width, _FARTHEST + 1))


def _two_scale(fine=12, coarse=24):
    stem = nn.Conv2d(1, fine, 4, stride=4, padding=2)
    return TwoScaleNetwork(stem, TwoScaleCell(fine, coarse), _flat_head(16 * coarse))


def _split(examples):
    """Training and validation examples, the same in every run."""
    order = torch.randperm(len(examples[0]), generator=torch.Generator().manual_seed(0))
    parts = order[VALIDATION_SIZE:], order[:VALIDATION_SIZE]
    return [torch.utils.data.TensorDataset(*(tensor[part] for tensor in examples)) for part in parts]


def _standardised(images):
    images = images.float()
    return (images - images.mean()) / images.std()


@cache
def _mnist():
    images, labels = read_mnist(DATA, "train")
    return _split((_standardised(images[:, None]), labels))


@cache
def _cifar():
    def read():
        files = sorted((DATA / "cifar10" / "train").glob("*/*"))
        classes = sorted({file.parent.name for file in files})
        images = torch.from_numpy(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2)
        return images.contiguous(), torch.tensor([classes.index(file.parent.name) for file in files])

    images, labels = cached(("cifar10", str(DATA)), read)
    return _split((_standardised(images), labels))


@cache
def _strings():
    """Bits and the parity of each prefix: 16 bits to train on, 48 to be scored on."""
    generator = torch.Generator().manual_seed(0)
    parts = (torch.randint(2, size, generator=generator) for size in ((20_000, 16), (VALIDATION_SIZE, 48)))
    return [torch.utils.data.TensorDataset(2.0 * bits[:, None] - 1, bits.cumsum(1) % 2) for bits in parts]


class Graphs(list):
    """Graphs that are indexed as a `TensorDataset` is, to give a batch and its labels."""

    def __getitem__(self, indices):
        batch = Batch.from_data_list([list.__getitem__(self, index) for index in indices])
        return batch, batch.y


@cache
def _proteins():
    """One node of each protein is marked, and every node is labelled with its distance from that one."""
    random = np.random.default_rng(0)
    graphs = []
    for graph in TUDataset(str(DATA), "PROTEINS"):
        adjacency = to_scipy_sparse_matrix(graph.edge_index, num_nodes=graph.num_nodes)
        hops = torch.from_numpy(dijkstra(adjacency, indices=random.integers(graph.num_nodes)))
        x = torch.cat([graph.x, (hops == 0)[:, None]], 1)
        graphs.append(Data(x, graph.edge_index, y=hops.clamp(max=_FARTHEST).long()))
    random.shuffle(graphs)
    return Graphs(graphs[256:]), Graphs(graphs[:256])


@dataclass(frozen=True)
class Task:
    """What to train, on what, and how far.

    Attributes:
        folder: What `DATA` must hold, if anything.
        target: The validation accuracy that stops the clock.
        updates: The length of a whole run, after which the final score is taken.
        held_out: Whether the task was kept out of the preset's tuning.
    """

    network: Callable[[], Network]
    data: Callable
    folder: str
    target: float
    updates: int
    batch_size: int = 64
    held_out: bool = False


TASKS = {
    "mnist": Task(partial(_convolutional, 1, 24, 7), _mnist, "MNIST", 0.94, 200),
    "transformer": Task(_transformer, _mnist, "MNIST", 0.92, 300),
    "parity": Task(_parity, _strings, "", 0.99, 300, batch_size=32),
    "graphs": Task(_graph, _proteins, "PROTEINS", 0.9, 500, batch_size=16),
    "cifar": Task(partial(_convolutional, 3, 16, 8), _cifar, "cifar10", 0.4, 250, held_out=True),
    "two-scale": Task(_two_scale, _mnist, "MNIST", 0.92, 200, held_out=True),
}
