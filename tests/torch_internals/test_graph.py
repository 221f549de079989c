import torch
from torch.utils.checkpoint import checkpoint

from silva_networks._torch.graph import GradientRouter, has_reentrant_checkpoint, leaves_of


def test_the_leaves_of_a_graph():
    x, weight = (torch.ones(2, requires_grad=True) for _ in range(2))
    point = x.sin()
    output = point * weight
    assert set(leaves_of(output)) == {x, weight}
    assert set(leaves_of(output, besides=point)) == {weight}


def test_only_a_reentrant_checkpoint_is_recognised():
    x = torch.ones(2, requires_grad=True)
    assert has_reentrant_checkpoint(2 * checkpoint(torch.sin, x, use_reentrant=True))
    assert not has_reentrant_checkpoint(2 * checkpoint(torch.sin, x, use_reentrant=False))


def test_a_recorded_evaluation_delivers_another_ones_gradient_once():
    weight = torch.tensor(2.0, requires_grad=True)

    @torch.enable_grad()
    def evaluate(value):
        point = torch.tensor(value, requires_grad=True)
        return point, point * weight

    recorded = evaluate(1.0)
    router = GradientRouter(recorded, evaluate(1.0))
    assert router.is_same_map

    def reroute(grad):
        router.pull_back(evaluate(5.0), grad)
        router.deliver()
        return torch.zeros_like(grad)

    with recorded[1].register_hook(reroute):
        assert torch.autograd.grad(recorded[1], weight, retain_graph=True) == (5,)
    assert torch.autograd.grad(recorded[1], weight) == (1,)
