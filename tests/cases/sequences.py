import torch
from contract import Case

CASES = [
    Case(
        "sequence_deq",
        lambda: {"dim": 8, "input_dim": 3, "output_dim": 2, "heads": 2},
        lambda: [torch.randn(3, 4, 3) * torch.tensor([0.1, 1.0, 5.0]).view(3, 1, 1)],
    ),
]
