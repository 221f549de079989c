import copy
import pickle
import weakref

import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from silva_networks import SILVAGraph
from silva_networks.operators.graph import Propagation
from silva_networks.operators.linear import Dense
from silva_networks.operators.pooling import pool

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def adjacency(edges, nodes, weights):
    return weights.new_zeros(nodes, nodes).index_put(tuple(edges), weights, accumulate=True)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 24), st.integers(0, 60), st.sampled_from([torch.float32, torch.float64]))
def test_every_form_gives_the_same_product_and_sound_bounds(nodes, count, dtype):
    edges, weights = torch.randint(nodes, (2, count)), torch.randn(count, dtype=dtype)
    matrix, z = adjacency(edges, nodes, weights), torch.randn(nodes, 3, dtype=dtype)
    uncoalesced = torch.sparse_coo_tensor(edges, weights, matrix.shape, check_invariants=True)
    forms = [(edges, weights), (edges.int(), weights[:, None]), (SILVAGraph(edges, nodes), weights)]
    forms += [(form, None) for form in (matrix, uncoalesced, matrix.to_sparse_csr(), SILVAGraph(matrix))]
    for form, weight in forms:
        graph = SILVAGraph.of(form, z, weight)
        assert_close(graph(z), matrix.T @ z)
        assert_close(graph.T.affine(z, z), matrix @ z + z)
    assert graph.is_symmetric() == torch.equal(matrix, matrix.T)
    assert SILVAGraph(matrix + matrix.T).normalized().is_symmetric()
    assert graph.radius_bound() * 1.0001 >= torch.linalg.eigvals(matrix.double().abs()).abs().max()
    assert graph.norm_bound() * 1.0001 >= torch.linalg.matrix_norm(matrix, 2)


def test_a_csr_matrix_with_unsorted_columns():
    columns, values = torch.tensor([1, 0, 1, 0]), torch.tensor([2.0, 1, 3, 2])
    graph = SILVAGraph(
        torch.sparse_csr_tensor(torch.tensor([0, 2, 4]), columns, values, check_invariants=False)
    )
    assert graph.is_symmetric()
    assert_close(graph.T(torch.eye(2)), torch.tensor([[1.0, 2], [2, 3]]))


def test_a_large_graph_stays_sparse_forward_and_backward():
    nodes = 200_000  # A dense matrix would need 160 GB.
    edges, z = torch.randint(nodes, (2, nodes)), torch.randn(nodes, 2)
    weights = torch.rand(nodes, requires_grad=True)
    product = SILVAGraph(edges, nodes, weights)(z)
    expected = scipy.sparse.coo_array((weights.detach(), tuple(edges)), (nodes, nodes)).T @ z.numpy()
    assert_close(product, torch.from_numpy(expected))
    product.sum().backward()
    assert_close(weights.grad, z[edges[0]].sum(1))


def test_large_products_are_made_in_blocks(monkeypatch):
    graph = SILVAGraph(torch.randint(50, (2, 90)), 50).normalized()
    z, weight, matrix = torch.randn(50, 3), torch.randn(3, 3), graph.to_dense()
    monkeypatch.setattr("silva_networks.operators.sparse._BLOCK", 21)
    both = Propagation(graph, Dense(weight))
    with torch.no_grad():
        assert_close(graph.T.affine(z, z), matrix.T @ z + z)
        assert_close(both(z), matrix @ z @ weight.T)
        assert_close(both.T.affine(z, z), matrix.T @ z @ weight + z)
    graph(z.requires_grad_()).mul_(2).sum().backward()
    assert_close(z.grad, matrix.T @ torch.full((50, 3), 2.0))


def test_a_conversion_is_reused_only_while_the_contents_are_the_same():
    edges, weights, z = torch.randint(9, (2, 12)), torch.rand(12), torch.randn(9, 2)
    sparse = adjacency(edges, 9, weights).to_sparse_csr()
    for _ in range(2):
        for form, weight in ((edges, None), (edges, weights), (sparse, None)):
            assert SILVAGraph.of(form, z, weight) is SILVAGraph.of(form, z, weight)
        assert_close(SILVAGraph.of(edges, z, weights)(z), adjacency(edges, 9, weights).T @ z)
        assert_close(SILVAGraph.of(sparse, z)(z), sparse.to_dense().T @ z)
        weights.numpy()[0] += 1  # Through NumPy, so that no version counter sees it.
        sparse.values().numpy()[0] += 1
        assert_close(SILVAGraph.of(edges, z, weights)(z), adjacency(edges, 9, weights).T @ z)
        edges.numpy()[1, 0] = (edges[1, 0] + 1) % 9
    assert SILVAGraph.of(edges, torch.ones(11, 1)).num_nodes == 11


def test_a_conversion_is_dropped_with_its_tensor_or_after_a_few_others():
    tensors, z = [torch.randint(9, (2, 12)) for _ in range(6)], torch.randn(9, 2)
    kept = [weakref.ref(SILVAGraph.of(edges, z).normalized()) for edges in tensors]
    assert [graph() is not None for graph in kept] == [False] * 2 + [True] * 4
    tensors.clear()
    assert not any(graph() for graph in kept)


def test_moving_keeps_what_is_known_of_a_graph():
    graph = SILVAGraph(torch.randint(9, (2, 12)), 9).normalized()
    moved = graph.to("meta")
    assert graph.to("cpu") is graph
    assert all(part.is_meta for part in (moved.values, *moved.ends, moved.in_degree(), moved.radius_bound()))
    assert not moved.from_edges


def test_a_dense_copy_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="Keep it sparse"):
        SILVAGraph(torch.zeros(2, 0, dtype=torch.int64), 2_000_000).to_dense()


def test_normalisations():
    edges, weights = torch.tensor([[0, 0, 1, 2], [1, 2, 2, 2]]), torch.tensor([3.0, 1.0, 1.0, 2.0])
    graph = SILVAGraph(edges, 4, weights)
    looped = torch.tensor([[1.0, 0, 0, 0], [3, 1, 0, 0], [1, 1, 2, 0], [0, 0, 0, 1]])
    degree = looped.sum(1)
    assert_close(graph.normalized("row").to_dense(), looped / degree[:, None])
    assert_close(graph.normalized().to_dense(), looped / torch.outer(degree, degree).sqrt())
    assert_close(graph.normalized("row", self_loops=False).to_dense().sum(1), torch.tensor([0.0, 1, 1, 0]))
    assert graph.normalized() is graph.normalized()
    assert graph.normalized("none") is graph


def test_the_radius_bound_is_tight_and_found_for_each_graph():
    star = torch.stack((torch.zeros(16, dtype=torch.int64), torch.arange(1, 17)))
    edges = torch.cat((star, torch.tensor([[17], [18]])), 1)
    graph = SILVAGraph(torch.cat((edges, edges.flip(0)), 1))
    assert_close(graph.radius_bound((torch.arange(19) > 16).long()), torch.tensor([4.0] * 17 + [1.0] * 2))


def test_zero_weights_need_no_reverse_edge():
    edges = torch.tensor([[0, 1, 1], [1, 0, 2]])
    assert SILVAGraph(edges, edge_weight=torch.tensor([1.0, 1, 0])).is_symmetric()
    assert not SILVAGraph(edges, edge_weight=torch.tensor([1.0, 2, 0])).is_symmetric()


@pytest.mark.parametrize("nodes", [3, 9])
def test_first_and_second_derivatives(nodes, float64):
    edges = torch.randint(nodes, (2, 7))
    inputs = (torch.rand(7, requires_grad=True), torch.randn(nodes, 2, requires_grad=True))

    def function(weights, z):
        graph = SILVAGraph(edges, nodes, weights).normalized()
        return graph.T.affine(graph(z), z)

    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_gradients_reach_a_matrix_and_the_zeros_of_a_dense_one():
    matrix, z = torch.eye(6).roll(1, 0), torch.randn(6, 2)
    dense, sparse = matrix.clone().requires_grad_(), matrix.to_sparse().requires_grad_()
    for form in (dense, sparse):
        SILVAGraph(form)(z).sum().backward()
    assert_close(dense.grad, z.sum(1, keepdim=True).expand(6, 6))
    assert_close(sparse.grad.to_dense(), dense.grad * matrix)


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("form", ["edges", "matrix"])
def test_a_graph_built_once_and_its_descendants_follow_learned_weights(form, trains, float64):
    edges = torch.randint(7, (2, 20))
    z = torch.randn(7, 2)
    weights = torch.nn.Parameter(torch.rand(20) if form == "edges" else torch.eye(7), requires_grad=trains)
    graph = SILVAGraph(edges, 7, weights) if form == "edges" else SILVAGraph(weights)
    reversed_means = graph.T.normalized("row", self_loops=False).T
    for _ in range(2):
        weights.data.copy_(torch.rand_like(weights))
        matrix = adjacency(edges, 7, weights) if form == "edges" else weights
        means = matrix / matrix.sum(1, keepdim=True).clamp_min(1e-9)
        assert_close(graph.to_dense(), matrix.T)
        assert graph.radius_bound() * 1.0001 >= torch.linalg.eigvals(matrix).abs().max()
        assert_close(pickle.loads(pickle.dumps(copy.deepcopy(reversed_means)))(z), means.T @ z)
        actual = graph(z) + SILVAGraph.of(reversed_means, z)(z)
        expected = (matrix + means).T @ z
        assert_close(actual, expected)
        if trains:
            assert_close(
                *(torch.autograd.grad(value.square().sum(), weights) for value in (actual, expected))
            )


def test_a_graph_first_used_in_inference_mode_can_be_trained_on_and_copied():
    z = torch.randn(30, 2, requires_grad=True)
    with torch.inference_mode():
        graph = SILVAGraph(torch.randint(30, (2, 40)), 30)
        expected = graph.normalized().T(torch.ones(30, 2))
    for other in (graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert_close(torch.autograd.grad(other.normalized()(z).sum(), z)[0], expected)


@pytest.mark.parametrize(
    ("graph", "weight", "message"),
    [
        (torch.tensor([[0], [4]]), None, "from 0 to 3; got 4"),
        (torch.tensor([[0], [-1]]), None, "from 0 to 3; got -1"),
        (torch.zeros(5, 2, dtype=torch.int64), None, r"edge_index must have shape \(2, edges\)"),
        (torch.zeros(2, 5), None, "int32 or int64"),
        (torch.eye(3), None, r"must have shape \(4, 4\)"),
        (torch.eye(4), torch.ones(4), "its own weights"),
        (torch.tensor([[0], [1]]), torch.ones(2), r"edge_weight must have shape \(1\)"),
        (torch.tensor([[0], [1]]), torch.tensor([torch.nan]), "must be finite"),
        (SILVAGraph(torch.tensor([[0], [1]])), None, "num_nodes"),
    ],
)
def test_bad_graphs_are_explained(graph, weight, message):
    with pytest.raises(ValueError, match=message):
        SILVAGraph.of(graph, torch.ones(4, 1), weight)


@pytest.mark.parametrize(
    ("pooling", "expected"), [("mean", [-2.0, 0, 5]), ("sum", [-4.0, 0, 5]), ("max", [-1.0, 0, 5])]
)
def test_pooling_with_an_unsorted_batch_and_an_empty_graph(pooling, expected):
    values = torch.tensor([[-1.0], [5.0], [-3.0]])
    assert pool(values, torch.tensor([0, 2, 0], dtype=torch.int32), pooling).flatten().tolist() == expected
