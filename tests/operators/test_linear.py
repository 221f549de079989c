import pytest
import torch
from torch.testing import assert_close

from silva_networks.operators.linear import inverse
from silva_networks.solvers.buffers import large_empty


@pytest.mark.parametrize("needs_pivots", [False, True])
@torch.no_grad()
def test_a_wide_inverse_is_as_accurate_as_its_dtype(needs_pivots):
    torch.manual_seed(0)
    identity = torch.eye(203)
    matrix = (identity.flip(0) if needs_pivots else identity) + 1e-3 * torch.randn(203, 203)
    assert_close(inverse(matrix), matrix.double().inverse().float(), atol=1e-6, rtol=0)


def test_a_large_buffer_is_reused_only_once_every_view_of_it_is_gone():
    first = large_empty(7, 9).fill_(1)
    address = first.data_ptr()
    view = first.detach()[2]
    del first
    second = large_empty(7, 9).fill_(2)
    assert view.eq(1).all()
    del view
    assert large_empty(7, 9).data_ptr() == address != second.data_ptr()
