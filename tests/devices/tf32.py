"""A stand-in for TF32, in which NVIDIA's GPUs run convolutions by default, and products on request."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# Which positional arguments of each operation are factors. Sums stay in float32.
FACTORS = {
    aten.convolution: slice(0, 2),
    aten.convolution_backward: slice(0, 3),
    aten.mm: slice(0, 2),
    aten.bmm: slice(0, 2),
    aten.addmm: slice(1, 3),
    aten.addmm_: slice(1, 3),
    aten.baddbmm: slice(1, 3),
    aten.baddbmm_: slice(1, 3),
}


def rounded(values):
    """To TF32's 11 significant bits."""
    mantissa, exponent = torch.frexp(values)
    return torch.ldexp((mantissa * 2**11).round() / 2**11, exponent)


class TF32(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        args = list(args)
        where = FACTORS.get(operation.overloadpacket, slice(0))
        if all(factor.dtype == torch.float32 and factor.layout == torch.strided for factor in args[where]):
            args[where] = map(rounded, args[where])
        return operation(*args, **kwargs or {})
