import torch
from torch.autograd.graph import saved_tensors_hooks

from silva_networks._torch.saving import Activations, is_saving_hooked, unhooked


def test_the_callers_hooks_are_noticed_and_can_be_kept_out():
    saved = []
    assert not is_saving_hooked()
    with saved_tensors_hooks(saved.append, print):
        assert is_saving_hooked()
        with unhooked():
            torch.ones(2, requires_grad=True).sin()
    assert saved == []


def test_activations_can_be_taken_and_given_back():
    x = torch.tensor(3.0, requires_grad=True)
    activations = Activations()
    with activations:
        y = x * x
    activations.give_back([2 * tensor for tensor in activations.take()])
    assert torch.autograd.grad(y, x) == (12,)
