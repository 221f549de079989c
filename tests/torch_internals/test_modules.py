import torch
from torch import nn

from silva_networks._torch.modules import children, parameter_names, snapshot, version


def test_children_and_parameters_are_those_that_pytorch_lists():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Tanh())
    assert list(children(model)) == list(model.children())
    assert parameter_names(model[0]) == ["weight"]


def test_a_snapshot_keeps_its_weights_and_their_gradients():
    model = nn.Sequential(nn.Linear(2, 1, bias=False))
    nn.init.ones_(model[0].weight)
    copy = snapshot(model)
    nn.init.zeros_(model[0].weight)
    output = copy(torch.tensor([2.0, 3.0]))
    output.backward()
    assert output.item() == 5
    assert model[0].weight.grad.tolist() == [[2, 3]]


def test_the_version_counts_changes_in_place():
    weight = torch.ones(2)
    before = version(weight)
    weight.mul_(2)
    assert version(weight) > before
