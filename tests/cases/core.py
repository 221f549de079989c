import torch
from contract import Case
from torch import nn


def vectors():
    return [torch.randn(4, 3) * torch.tensor([[0.1], [1.0], [1.0], [5.0]])]


def monotone(label, **options):
    return Case(
        "mondeq",
        lambda: {"in_dim": 3, "state_dim": 5, "out_dim": 2, **options},
        vectors,
        label,
        certified=True,
        parts=("source", "operator", "readout"),
    )


def small(module):
    for parameter in module.parameters():
        parameter.data *= 0.3
    return module


CASES = [
    Case("silva_layer", lambda: {"in_dim": 3, "hidden_dim": 5}, vectors, parts=("source", "self_term")),
    Case(
        "silva_layer",
        lambda: {
            "in_dim": 3,
            "hidden_dim": 5,
            "local": small(nn.Conv1d(2, 2, 3, padding=1)),
            "global_term": small(nn.Linear(5, 5)),
        },
        lambda: [torch.randn(4, 2, 3)],
        "branches",
        parts=("local", "global_term"),
    ),
    monotone("default"),
    monotone("forward_backward", splitting="forward_backward"),
    monotone("small_margin", splitting="peaceman_rachford", margin=0.1),
    monotone("tanh", prox=torch.tanh, splitting="peaceman_rachford"),
    monotone("soft_threshold", prox=nn.Softshrink(0.1)),
]
