import torch
from contract import Case
from torch import nn

import silva_networks as silva

SIZES = {"in_dim": 3, "state_dim": 4, "out_dim": 2}


def vectors():
    return [torch.randn(3, 3) * torch.tensor([[0.1], [1.0], [4.0]])]


def images():
    return [torch.randn(2, 3, 3, 4)]


def case(family, label, inputs=vectors, parts=(), options=dict, **fields):
    certified = family != "deltadeq"
    return Case(family, lambda: SIZES | options(), inputs, label, certified=certified, parts=parts, **fields)


CASES = [
    case("pcdeq", "default", parts=("source", "transition", "readout")),
    case(
        "pcdeq",
        "sigmoid_convolution",
        images,
        options=lambda: {"variant": 2, "operator": "conv2d", "weight_parameterization": "source_weight_norm"},
    ),
    case("nemon", "default", parts=("source", "operator", "readout")),
    case("nemon", "tanh", options=lambda: {"activation": torch.tanh}),
    case("deltadeq", "default", parts=("source", "recurrent", "readout")),
    case(
        "deltadeq",
        "cached_convolution",
        images,
        options=lambda: {"recurrent": nn.Conv2d(4, 4, 3, padding=1)},
        call=lambda model, inputs: model(inputs, use_delta=True),
    ),
    case(
        "mondeq",
        "convolution",
        images,
        parts=("operator",),
        options=lambda: {"operator": silva.SILVAMonotoneConvOperator(4)},
    ),
]
