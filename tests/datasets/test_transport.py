import pytest
import torch
from torch.testing import assert_close

from silva_networks import make_graph_transport_dataset, make_monotone_chain_dataset


@pytest.mark.parametrize("nodes", [3, 12])
def test_the_transport_target_is_the_dense_solution(nodes, float64):
    data = make_graph_transport_dataset(samples=2, nodes=nodes, advection_scale=0.4, dtype=torch.float64)
    identity = torch.eye(nodes)
    before, after = identity.roll(1, 0), identity.roll(-1, 0)
    matrix = 0.95 * identity - 0.2 * ((before + after) / 2 - identity) + 0.4 * (after - before) / 2
    assert_close(data.target.view(2, nodes, 1), torch.linalg.solve(matrix, data.x[:, :1].view(2, nodes, 1)))
    assert data.equation_residual().abs().max() < 1e-12
    assert_close(data.equation_residual(data.target + 1), torch.full_like(data.target, 0.95))
    assert data.x.shape == (2 * nodes, 3)
    assert torch.equal(*data.batch[data.edge_index])


@pytest.mark.parametrize("nodes", [2, 9])
def test_the_chain_target_is_the_dense_solution(nodes, float64):
    data = make_monotone_chain_dataset(nodes=nodes, channels=2, diffusion=3.0, dtype=torch.float64)
    links = torch.ones(nodes - 1).diag(1) + torch.ones(nodes - 1).diag(-1)
    laplacian = torch.eye(nodes) - links / torch.outer(links.sum(0), links.sum(0)).sqrt()
    assert_close(data.target, torch.linalg.solve(torch.eye(nodes) + 1.5 * laplacian, data.source))
    assert data.equation_residual().abs().max() < 1e-12
    assert_close(data.equation_residual(0 * data.target), -data.source)


@pytest.mark.parametrize("make", [make_graph_transport_dataset, make_monotone_chain_dataset])
def test_builders_repeat_and_check_their_sizes(make):
    assert torch.equal(make().target, make().target)
    assert not torch.equal(make().target, make(seed=1).target)
    assert make().target.dtype == torch.float32
    with pytest.raises(ValueError, match="nodes must be"):
        make(nodes=1)
