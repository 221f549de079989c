import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from silva_networks.solvers.products import Chain, Evaluation
from silva_networks.solvers.state import Layout

SHAPE = (4, 3, 4)


def trace(function, batch_dims):
    first, second, x = nn.Linear(4, 6), nn.Linear(6, 4, bias=False), torch.randn(SHAPE, requires_grad=True)
    layout = Layout(x, batch_dims)

    def packed(z):
        return layout.pack(function(layout.unpack(z), x, lambda z: second(F.gelu(first(z)))))

    point = layout.pack(torch.randn(SHAPE)).requires_grad_()
    return Chain.trace(Evaluation.of(packed, point)), torch.autograd.functional.jacobian(packed, point)


@pytest.mark.parametrize("batch_dims", [0, 1])
@pytest.mark.parametrize(
    "function",
    [
        lambda z, x, mlp: torch.tanh(mlp(z) + x),
        lambda z, x, mlp: z + mlp(z + mlp(z)) - 2 * z,
        lambda z, x, mlp: torch.sigmoid(mlp(z)) * z / (2 + x.exp()),
        lambda z, x, mlp: torch.add(x, z, alpha=0.3).relu_() + z * z - x / (2 + z.sin()),
        lambda z, x, mlp: x[0, 0] * F.silu(z) + F.softplus(-z) + F.elu(z) + F.leaky_relu(z).cos(),
        lambda z, x, mlp: mlp(z) + x.softmax(0),
    ],
)
def test_a_chain_is_the_transposed_jacobian(function, batch_dims, float64):
    chain, jacobian = trace(function, batch_dims)
    v = torch.randn(jacobian.shape[:2])
    expected = torch.einsum("ab,abcd->cd", v, jacobian)
    assert_close(chain(v), expected)
    assert_close(chain.affine(v[-1:], v[-1:], *(slope[-1:] for slope in chain.slopes)), (expected + v)[-1:])


@pytest.mark.parametrize(
    "function",
    [
        lambda z, x, mlp: mlp(z) + z.softmax(-1),
        lambda z, x, mlp: z - z.mean(0),
        lambda z, x, mlp: (x[:, 0] @ z.view(4, 12)).view(SHAPE),
        lambda z, x, mlp: (z.view(3, 16) @ x.view(3, 16).T @ x.view(3, 16)).view(SHAPE),
        lambda z, x, mlp: (z.view(4, 12, 1) * x.view(4, 1, 12)).view(4, 144) @ torch.ones(144, 12),
        lambda z, x, mlp: mlp(z.float().double()),
    ],
)
def test_other_maps_are_left_to_autograd(function, float64):
    assert trace(function, 1)[0] is None
