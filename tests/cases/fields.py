import torch
from contract import Case
from torch.nn import functional as F


def fourier(label, grid=(5, 6), parts=(), **options):
    return Case(
        "fno_deq",
        lambda: {"in_channels": 2, "state_channels": 3, "out_channels": 1, **options},
        lambda: [torch.randn(3, 2, *grid)],
        label,
        parts=parts,
    )


CASES = [
    fourier("default", parts=("forcing_lift", "block", "readout")),
    fourier("deep_1d", (9,), modes=(3,), block_depth=3, injection="inside"),
    fourier(
        "paper",
        activation=F.gelu,
        injection="inside",
        pointwise_width=4,
        coordinates=True,
        padding=2,
        decoder_width=4,
    ),
]
