import pytest
import torch
from torch.testing import assert_close

from silva_networks._torch.batching import map_rows


def test_map_rows_is_vmap():
    def function(x, t):
        return [x.cumsum(0) * t, torch.ones(2)]

    x = torch.randn(4, 3, requires_grad=True)
    t = torch.randn(4)
    ours, theirs = map_rows(function, x, t), torch.vmap(function)(x, t)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(values[0].sum(), x) for values in (ours, theirs)))


def test_map_rows_refuses_random_numbers_and_leaves_no_level_behind():
    with pytest.raises(RuntimeError, match="randomness"):
        map_rows(lambda x: [torch.rand(())], torch.ones(2))
    assert torch.rand(2).shape == (2,)
