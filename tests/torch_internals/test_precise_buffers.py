import pytest
import torch
from torch import nn

from silva_networks._torch.precise_buffers import PreciseBuffers


@pytest.mark.parametrize("cast", [nn.Module.half, nn.Module.bfloat16, lambda module: module.to(torch.half)])
def test_a_cast_of_the_parent_spares_the_buffers_but_not_the_weights(cast):
    values = torch.rand(5)
    module = PreciseBuffers()
    module.table = nn.Buffer(values.clone())
    module.child = nn.Linear(1, 1)
    parent = cast(nn.Sequential(module))
    assert torch.equal(module.table, values)
    assert module.child.weight.element_size() == 2
    assert parent.double()[0].table.dtype == torch.float64
    assert parent.to("meta", torch.half)[0].table.is_meta
