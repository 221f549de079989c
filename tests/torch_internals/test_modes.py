import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from silva_networks._torch import modes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("transform", [func.grad, func.vmap, func.jacfwd])
def test_a_transform_is_noticed_and_its_tensors_can_be_read(transform):
    seen = []

    def f(x):
        seen.append((modes.is_transformed(), modes.unwrapped(x).tolist(), modes.largest(x)))
        return x.sum()

    transform(f)(torch.tensor([1.0, 3.0]))
    assert seen == [(True, [1, 3], 3)]


def test_dual_tensors_count_as_a_transform():
    with forward_ad.dual_level():
        assert modes.is_transformed()
    assert not modes.is_transformed()


def test_both_kinds_of_batched_gradient_are_noticed():
    x = torch.ones(2, requires_grad=True)
    y = 2 * x
    seen = []
    y.register_hook(lambda grad: seen.append(modes.is_batched(grad)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    func.vmap(lambda grad: torch.autograd.grad(y, x, grad))(torch.eye(2))
    assert seen == [False, True, True]


def test_the_compiler_stays_out_when_it_is_told_to():
    graphs = []
    compile = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    compile(modes.uncompiled(lambda x: x.sin() + 1))(torch.ones(2))
    compiled = compile(lambda x: x.cos() + 1)
    with modes.eagerly():
        compiled(torch.ones(2))
    assert graphs == []
    compiled(torch.ones(2))
    assert len(graphs) == 1


def test_compiling_is_not_taken_for_exporting():
    class Flag(torch.nn.Module):
        def forward(self, x):
            return x + modes.is_exporting()

    zero = torch.zeros(())
    assert torch.compile(Flag(), backend="eager")(zero) == 0
    for strict in (False, True):
        assert torch.export.export(Flag(), (zero,), strict=strict).module()(zero) == 1


def test_an_exported_assertion_is_checked_on_each_input():
    class Positive(torch.nn.Module):
        def forward(self, x):
            modes.assert_in_graph((x > 0).all(), "must be positive")
            return x + 1

    program = torch.export.export(Positive(), (torch.ones(2),)).module()
    with pytest.raises(RuntimeError, match="must be positive"):
        program(-torch.ones(2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_recomputation_is_noticed(reentrant):
    seen = []

    def f(x):
        seen.append(modes.is_in_backward())
        return x.sin()

    checkpoint(f, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    assert seen == [False, True]
