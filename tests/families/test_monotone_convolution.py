import pytest
import torch
from torch.testing import assert_close

import silva_networks as silva

GRIDS = [(4, 6), (5, 3), (1, 2)]


def operator(kernel_size=3):
    module = silva.SILVAMonotoneConvOperator(2, kernel_size=kernel_size, margin=0.3)
    for parameter in module.parameters():
        parameter.data.normal_(std=0.3)
    return module


def dense(module, grid):
    """W from its definition, by shifting every basis image."""
    size, half = 2 * grid[0] * grid[1], module.kernel_size // 2
    basis, taps = torch.eye(size).view(size, 2, *grid), range(module.kernel_size)

    def matrix(kernel):
        shifted = ((kernel[..., i, j], basis.roll((half - i, half - j), (2, 3))) for i in taps for j in taps)
        return sum(torch.einsum("oc,nchw->ohwn", *pair) for pair in shifted).reshape(size, size)

    a, b = matrix(module.a_factor), matrix(module.skew_factor)
    return (1 - module.margin) * torch.eye(size) - a.T @ a + b - b.T


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("kernel_size", [1, 3, 5])
def test_product_resolvent_and_certificate_match_the_dense_matrix(grid, kernel_size, float64):
    module, z = operator(kernel_size), torch.randn(3, 2, *grid)
    weight, rows = dense(module, grid), z.flatten(1)
    eye = torch.eye(len(weight))
    assert_close(module(z).flatten(1), rows @ weight.T)
    assert_close(module.resolvent(z, 0.7).flatten(1), torch.linalg.solve(1.7 * eye - 0.7 * weight, rows.T).T)
    least = torch.linalg.eigvalsh(eye - (weight + weight.T) / 2)[0]
    assert_close(module.monotonicity_certificate(grid), least)
    assert 0 < module.monotonicity_certificate() <= least + 1e-12


@pytest.mark.parametrize("splitting", ["auto", "forward_backward"])
def test_the_equilibrium_solves_the_dense_equation(splitting, float64):
    model = silva.SILVAMonotoneOperatorEquilibrium(3, 2, 1, operator=operator(), splitting=splitting)
    x = torch.randn(2, 3, 3, 4)
    result = model(x, return_result=True)
    z = result.state.flatten(1)
    assert_close(z, torch.relu(z @ dense(model.operator, (3, 4)).T + model.source(x).flatten(1)))
    assert_close(result.monotonicity_certificate, model.operator.monotonicity_certificate((3, 4)))
    assert result.output.shape == (2, 1, 3, 4)
    assert model(x[:0]).shape == (0, 1, 3, 4)


def test_the_symbol_is_built_once_a_training_step(monkeypatch):
    kind, calls = silva.SILVAMonotoneConvOperator, []
    symbol = kind.symbol
    monkeypatch.setattr(kind, "symbol", lambda self, *grid: calls.append(grid) or symbol(self, *grid))
    silva.SILVAMonotoneOperatorEquilibrium(3, 2, 1, operator=operator())(
        torch.randn(2, 3, 5, 4)
    ).sum().backward()
    assert calls == [(5, 4)]


def test_bad_input():
    with pytest.raises(ValueError, match="odd"):
        operator(kernel_size=4)
    with pytest.raises(ValueError, match=r"must have shape \(batch, 2, height, width\)"):
        operator()(torch.randn(3, 2))
