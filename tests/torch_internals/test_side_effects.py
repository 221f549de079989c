import torch
from torch import nn

from silva_networks._torch.side_effects import Freezer
from silva_networks.solvers.problem import Problem
from silva_networks.solvers.state import Layout


def freeze(f, z):
    return Freezer(Problem(f, z), Layout(z, 0))


def test_buffers_end_one_update_ahead_or_where_they_were():
    norm = nn.BatchNorm1d(2)
    z = torch.randn(4, 2)
    freezer = freeze(norm, z)
    freezer.wrap(norm)(z)
    assert norm.num_batches_tracked == 1
    freezer.undo()
    assert norm.num_batches_tracked == 0


def test_a_write_that_changed_no_value_is_noticed():
    frozen = freeze(torch.relu_, torch.zeros(2)).wrap(torch.relu_)
    z = -torch.ones(2)
    frozen(z)
    assert z.tolist() == [-1, -1]
