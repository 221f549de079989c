import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from silva_networks._torch import derivatives


def test_the_backward_kernels_agree_with_autograd():
    x = torch.randn(3, 4, requires_grad=True)
    grad = torch.randn(3, 4)
    norm = nn.LayerNorm(4)
    nn.init.normal_(norm.weight)
    normalized, pullback = derivatives.layer_norm_with_pullback(norm)(x)
    assert_close(normalized, norm(x))
    for actual, output in (
        (derivatives.softmax_backward(grad, x.softmax(-1)), x.softmax(-1)),
        (derivatives.gelu_backward(grad, x), F.gelu(x)),
        (pullback(grad), norm(x)),
    ):
        assert_close(actual, torch.autograd.grad(output, x, grad)[0])


def test_a_callback_runs_after_the_last_gradient():
    x = torch.ones(1, requires_grad=True)
    seen = []
    y = 3 * x
    derivatives.after_backward(y, lambda: seen.append(x.grad.item()))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [3]
