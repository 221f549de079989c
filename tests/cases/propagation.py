import torch
from contract import Case

SIZES = {"in_dim": 3, "state_dim": 4, "out_dim": 2}


def directed_edges():
    return [torch.randn(6, 3), torch.tensor([[0, 1, 2, 3, 3, 3], [1, 2, 0, 0, 4, 4]])]


def undirected_edges():
    x, edges = directed_edges()
    return [x, torch.cat((edges, edges.flip(0)), 1)]


def signed_matrix():
    return [torch.randn(6, 3), (torch.rand(6, 6) - 0.3) / 5]


def symmetrised(model, x, matrix):
    return model(x, (matrix + matrix.T) / 2)


def case(family, label, inputs, options=dict, **fields):
    return Case(family, lambda: {**SIZES, **options()}, inputs, label, certified=True, sample=None, **fields)


CASES = [
    case("eignn", "default", directed_edges, parts=("source", "readout")),
    case("eignn", "series", undirected_edges, lambda: {"solve_mode": "iterative"}),
    case(
        "eignn",
        "closed_form",
        signed_matrix,
        lambda: {"solve_mode": "closed_form", "learnable_gamma": True},
        call=symmetrised,
    ),
    case("mgnni", "default", undirected_edges, parts=("source", "readout")),
    case("mgnni", "mean", signed_matrix, lambda: {"fusion": "mean", "scales": (1, 3)}),
]
