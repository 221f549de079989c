"""One training step of each graph family at 100 thousand and at a million nodes, from plain tensors.

Each runs in a process of its own. Memory is that process's peak, with PyTorch and the data included.
"""

import resource
import subprocess
import sys

import torch
from graphs import CLASSES, WIDTH, random_graph
from harness import clock, print_table
from torch.nn import functional as F

import silva_networks as silva

FAMILIES = ("ignn", "mignn", "eignn", "mgnni", "pgcn_deq")


def measure(family, nodes):
    torch.manual_seed(0)
    model = silva.silva_equilibrium_model(family, in_dim=WIDTH, state_dim=WIDTH, out_dim=CLASSES)
    optimizer = torch.optim.Adam(model.parameters())
    x, edges, labels = torch.randn(nodes, WIDTH), random_graph(nodes), torch.randint(CLASSES, (nodes,))
    fields = {"edge_velocity": torch.randn(edges.shape[1])} if family == "pgcn_deq" else {}
    model(x[:100], random_graph(100)).sum().backward()  # Loads the kernels, which is not the step's cost.
    start = clock()
    with silva.SolveRecorder() as recorder:
        F.cross_entropy(model(x, edges, **fields), labels).backward()
    optimizer.step()
    seconds, peak = clock() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(seconds, peak / 1e9, recorder.forward.iterations, recorder.backward.iterations)


def run(family, nodes):
    command = [sys.executable, __file__, family, str(nodes)]
    return [float(word) for word in subprocess.run(command, check=True, capture_output=True).stdout.split()]


def main():
    rows = []
    for family in FAMILIES:
        small, large = run(family, 100_000), run(family, 1_000_000)
        figures = (small[0], large[0], large[0] / small[0], small[1], large[1])
        rows.append([family, *(f"{value:.2f}" for value in figures), f"{large[2]:.0f} + {large[3]:.0f}"])
    header = ["family", "s at 100k", "s at 1M", "ratio", "GB at 100k", "GB at 1M", "solver steps at 1M"]
    print_table(f"Training step at scale, width {WIDTH}, ten edges a node", header, rows)


if __name__ == "__main__":
    measure(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
