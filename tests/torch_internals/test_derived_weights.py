import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from silva_networks._torch.derived_weights import DerivedWeight

NORMS = [
    nn.utils.spectral_norm,
    nn.utils.weight_norm,
    parametrizations.spectral_norm,
    parametrizations.orthogonal,
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", NORMS)
def test_a_held_weight_is_not_derived_again(norm):
    linear = norm(nn.Linear(3, 3, bias=False))
    (weight,) = (
        DerivedWeight(part, maker) for part in linear.modules() for maker in DerivedWeight.makers(part)
    )
    with weight.listener:
        first = linear(torch.eye(3))
    assert weight.valid
    for parameter in linear.parameters():
        parameter.data = torch.randn_like(parameter)
    with weight.held():
        assert torch.equal(linear(torch.eye(3)), first)
    assert not torch.equal(linear(torch.eye(3)), first)
