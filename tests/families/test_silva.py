import pytest
import torch
from torch import nn
from torch.testing import assert_close

import silva_networks as silva
from silva_networks import SILVAGraph, SILVALayer, SolverConfig

EDGES = torch.tensor([[0, 0, 2, 3, 1, 4, 4], [2, 3, 3, 0, 4, 1, 4]])
BATCH = torch.tensor([0, 2, 0, 0, 2, 2])


def dense_branch(name, branch, z, weights):
    """The named branch as a dense matrix of weights, whose rows are normalised."""
    matrix = torch.zeros(6, 6).index_put((EDGES[1], EDGES[0]), weights)
    if name == "graph_attention":
        matrix = matrix + (matrix.diagonal() == 0).diag()
    if name in ("mean", "attention"):
        matrix = (BATCH[:, None] == BATCH).to(z)
    if "attention" in name:
        matrix = matrix * (branch.query(z) @ branch.key(z).T / z.shape[1] ** 0.5).exp()
    return nn.functional.normalize(matrix, 1) @ branch.value(z)


@pytest.mark.parametrize(("local", "global_term"), [("graph", "mean"), ("graph_attention", "attention")])
def test_named_branches_match_dense_unrolling_to_second_order(local, global_term, float64):
    layer = SILVALayer(3, 4, local, global_term)
    x, weights = torch.randn(6, 3, requires_grad=True), (0.5 + torch.rand(7)).requires_grad_()
    z = injection = layer.source(x)
    for _ in range(60):
        fields = (
            dense_branch(local, layer.local, z, weights),
            dense_branch(global_term, layer.global_term, z, weights),
        )
        z = torch.tanh(sum(fields, injection))

    def derivatives(state):
        leaves = [x, weights, *layer.parameters()]
        first = torch.autograd.grad(state.square().sum(), leaves, create_graph=True)
        return state, first, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    assert_close(derivatives(layer(x, EDGES, weights, BATCH)), derivatives(z), rtol=1e-6, atol=1e-6)
    assert_close(layer(x, SILVAGraph(EDGES, 6, weights), batch=BATCH), z)
    layer.local.register_forward_hook(lambda _module, _inputs, output: 0 * output)
    assert not torch.allclose(layer(x, EDGES, weights, BATCH), z)


@pytest.mark.parametrize("name", ["mean", "attention"])
def test_global_branches_keep_sets_apart(name, float64):
    layer, sets = SILVALayer(3, 4, global_term=name), torch.randn(2, 5, 3)
    alone = torch.stack([layer(points) for points in sets])
    assert_close(layer(sets), alone)
    assert_close(layer(sets.flatten(0, 1), batch=torch.arange(10) // 5), alone.flatten(0, 1))


def test_each_graph_of_a_batch_converges_and_reports_alone():
    layer, x = SILVALayer(3, 4, "graph", "mean", config=SolverConfig(on_failure="ignore")), torch.randn(6, 3)
    batch = (BATCH > 0).long()
    expected = layer(x, EDGES, batch=batch)
    x[1] = torch.nan
    result = layer(x, EDGES, batch=batch, return_result=True)
    assert result.status == ("converged", "non-finite")
    assert_close(result.z[batch == 0], expected[batch == 0], atol=1e-4, rtol=0)


def test_module_branches_add_up_and_get_the_arguments_that_they_name(float64):
    class Shift(nn.Module):
        def forward(self, z, edge_index, edge_attr):
            return torch.zeros_like(z).index_add(0, edge_index[1], edge_attr[:, :1] * z[edge_index[0]])

    class Spread(nn.Module):
        def forward(self, z, batch):
            return 0.1 * (batch[:, None] == batch).to(z) @ z

    own, attributes = nn.Linear(1, 1, bias=False), 0.1 * torch.rand(7, 2)
    own.weight.data.fill_(0.2)
    layer, x = SILVALayer(3, 1, Shift(), Spread(), own, activation=nn.Identity()), torch.randn(6, 3)
    local = torch.zeros(6, 6).index_put((EDGES[1], EDGES[0]), attributes[:, 0])
    matrix = 0.8 * torch.eye(6) - local - 0.1 * (BATCH[:, None] == BATCH)
    assert_close(layer(x, EDGES, attributes, BATCH), torch.linalg.solve(matrix, layer.source(x)))


def test_chained_equilibria_have_their_own_solvers_and_results(float64):
    first = SILVALayer(3, 4, config=SolverConfig(solver="broyden", backward_solver="gmres"))
    second = SILVALayer(4, 2, "graph", config=SolverConfig(solver="anderson", backward_solver="picard"))
    x = torch.randn(6, 3, requires_grad=True)
    inner = first(x, return_result=True)
    outer = second(inner.z, EDGES, return_result=True)
    outer.z.sum().backward()
    solvers = [(result.solver, result.backward.solver) for result in (inner, outer)]
    assert solvers == [("broyden", "gmres"), ("anderson", "picard")]
    assert torch.autograd.gradcheck(lambda x: second(first(x), EDGES), x, eps=1e-4, fast_mode=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda activation: SILVALayer(3, 4, activation=activation),
        lambda activation: silva.SILVAMonotoneOperatorEquilibrium(3, 4, 2, prox=activation),
        lambda activation: silva.SILVANonEuclideanEquilibrium(3, 4, 2, activation=activation),
        lambda activation: silva.SILVADeltaEquilibrium(3, 4, 2, activation=activation).eval(),
    ],
)
def test_a_hook_on_the_activation_runs(build):
    activation = nn.ReLU()
    activation.register_forward_hook(lambda _module, _inputs, output: 0 * output + 0.25)
    result = build(activation)(torch.randn(5, 3), return_result=True)
    assert_close(getattr(result, "solver_result", result).z, torch.full((5, 4), 0.25))


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="local must be one of 'graph', 'graph_attention'"):
        SILVALayer(3, 4, local="mean")
    with pytest.raises(TypeError, match="self_term must be a module"):
        SILVALayer(3, 4, self_term="graph")
    layer, x = SILVALayer(3, 4, "graph", "mean"), torch.randn(6, 3)
    with pytest.raises(ValueError, match="needs edge_index"):
        layer(x)
    with pytest.raises(ValueError, match="one weight an edge"):
        layer(x, EDGES, torch.ones(7, 2))
    with pytest.raises(ValueError, match=r"batch must have shape \(6\)"):
        layer(x, EDGES, batch=BATCH[:3])
