import torch
from contract import Case
from regularizers import Roughness

import silva_networks as silva


def fourier(label, grid=(5, 6), parts=(), **options):
    return Case(
        "fno_deq",
        lambda: {"in_channels": 2, "state_channels": 3, "out_channels": 1, **options},
        lambda: [torch.randn(3, 2, *grid)],
        label,
        parts=parts,
    )


def poisson():
    blur = silva.periodic_blur
    transition = silva.SILVABurgMirrorTransition(
        forward_operator=blur, adjoint_operator=blur, regularizer=Roughness(), step_size=0.1
    )
    return {"transition": transition}


CASES = [
    Case("deq_md", poisson, lambda: [0.5 + torch.rand(3, 1, 2, 3)], parts=("transition",)),
    fourier("default", parts=("forcing_lift", "block", "readout")),
    fourier("deep_1d", (9,), modes=(3,), block_depth=2, injection="inside"),
]
