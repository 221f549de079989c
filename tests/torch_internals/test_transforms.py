import pytest
import torch
from torch import func
from torch.testing import assert_close

from silva_networks._torch.transforms import Transforms, over_legacy_vmap

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def test_stepping_beneath_every_kind_of_transform_and_back():
    def f(x):
        transforms = Transforms(x)
        assert (transforms.reverse, transforms.forward) == (1, 1)
        with transforms.undifferentiated():
            rows = transforms.lower(x)
        with transforms.beneath():
            assert torch.equal(rows, given.flatten(0, 1))  # `vmap` would forbid reading them.
            squares = transforms.lowered(lambda z: z * x)(rows)
        return (transforms.lift(squares) * x).sum()  # The squares are constants.

    given = torch.randn(4, 2, 3)
    gradient, tangent = func.vmap(lambda x: func.jvp(func.grad(f), (x,), (x,)))(given)
    assert_close(gradient, given**2)
    assert not tangent.any()


def test_stepping_beneath_batched_gradients():
    x = torch.ones(2, requires_grad=True)
    y = x.clone()
    y.register_hook(lambda grad: over_legacy_vmap(lambda stack: stack.flip(0), grad))
    grads = torch.randn(3, 2)
    assert_close(torch.autograd.grad(y, x, grads, is_grads_batched=True)[0], grads.flip(0))
    assert over_legacy_vmap(torch.neg, grads) is None
