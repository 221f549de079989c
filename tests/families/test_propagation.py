"""EIGNN and MGNNI against dense solves of the Kronecker system."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import silva_networks as silva
from silva_networks.operators.gate import fast_paths_off

Eignn = silva.SILVAEfficientInfiniteGraphEquilibrium
Mgnni = silva.SILVAMultiscaleGraphImplicitNetwork
MODES = ("closed_form", "iterative")

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:Sparse")]


def gram(factor):
    product = factor.T @ factor
    return product / (product.square().sum().sqrt() + 1e-12)


def exact(operator, factor, gamma, injection, hops=1):
    system = gamma * torch.kron(operator.matrix_power(hops).T.contiguous(), gram(factor))
    return torch.linalg.solve(torch.eye(len(system)) - system, injection.flatten()).view_as(injection)


def ring(nodes):
    step = torch.eye(nodes).roll(1, 0)
    return (step + step.T) / 2


def ring_edges(nodes):
    forward = torch.stack((torch.arange(nodes), torch.arange(nodes).roll(1)))
    return torch.cat((forward, forward.flip(0)), 1)


def directed(nodes):
    weights = torch.rand(nodes, nodes) * (torch.rand(nodes, nodes) < 0.3) + torch.eye(nodes)
    return weights / weights.sum(0)


def assert_same_with_gradients(value, truth, leaves):
    probe = torch.randn_like(truth)
    assert_close(value, truth, rtol=1e-7, atol=1e-8)
    gradients = [torch.autograd.grad((v * probe).sum(), leaves) for v in (value, truth)]
    assert_close(*gradients, rtol=1e-6, atol=1e-7)


def test_a_learned_gamma_can_leave_zero():
    model, x = Eignn(3, 4, 2, gamma=0.0, learnable_gamma=True), torch.randn(8, 3)
    truth = exact(ring(8), model.factor, model.gamma, model.source(x))
    assert_same_with_gradients(model(x, ring(8), return_result=True).state, truth, [model.gamma])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("factor", ["random", "identity", "orthogonal", "rank one"])
def test_eignn_is_exact_even_with_repeated_eigenvalues(mode, factor):
    model = Eignn(3, 4, 2, gamma=0.95, learnable_gamma=True, solve_mode=mode)
    model.factor.data = {
        "random": model.factor.data,
        "identity": torch.eye(4),
        "orthogonal": torch.linalg.qr(torch.randn(4, 4)).Q,
        "rank one": torch.ones(4, 4),
    }[factor]
    x, operator = torch.randn(8, 3), ring(8).requires_grad_()
    result = model(x, operator, return_result=True)
    truth = exact(operator, model.factor, model.gamma, model.source(x))
    assert_same_with_gradients(
        result.state, truth, [operator, model.factor, model.gamma, model.source.weight]
    )
    assert result.solve_mode == mode
    assert result.solver_result.iterations == result.solver_result.backward.iterations == 0
    assert_close(result.denominator_margin, 1 - 0.95 * torch.linalg.eigvalsh(gram(model.factor))[-1])


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_directed_operator_is_applied_transposed(convert):
    model, x, operator = Eignn(3, 12, 2), torch.randn(9, 3), directed(9)
    truth = exact(operator, model.factor, 0.8, model.source(x))
    for graph in (convert(operator), silva.SILVAGraph(convert(operator))):
        result = model(x, graph, return_result=True)
        assert_close(result.state, truth)
        assert result.solve_mode == "iterative"
    with pytest.raises(ValueError, match="symmetric"):
        Eignn(3, 4, 2, solve_mode="closed_form")(x, convert(operator))


@pytest.mark.parametrize("mode", MODES)
def test_an_edge_list_is_normalised_with_self_loops(mode):
    model, x = Eignn(3, 4, 2, solve_mode=mode), torch.randn(7, 3)
    operator = torch.block_diag((2 * ring(6) + torch.eye(6)) / 3, torch.ones(1, 1))  # One node is isolated.
    assert_close(model(x, ring_edges(6).int()), model(x, operator))
    assert model(x[:0], ring_edges(0)).shape == (0, 2)


@pytest.mark.parametrize("model_class", [Eignn, Mgnni])
def test_an_ill_posed_graph_is_refused_with_its_margin(model_class):
    model, x = model_class(3, 1, 2), torch.randn(6, 3)
    with pytest.raises(ValueError, match=r"margin.* is -3 and"):
        model(x, 1 - torch.eye(6))


def test_the_radius_decides_and_not_a_bound_on_it():
    model, x = Eignn(3, 1, 2), torch.randn(4, 3)
    signs = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    for operator, radius in ((torch.kron(signs, signs) / 2, 1), (3 * torch.ones(4, 4).triu(1), 0)):
        result = model(x, operator, return_result=True)
        assert_close(result.state, exact(operator, model.factor, 0.8, model.source(x)))
        assert float(result.denominator_margin) == pytest.approx(1 - 0.8 * radius)


def test_a_spectrum_is_checked_against_the_graph():
    model, x, operator = Eignn(3, 4, 2), torch.randn(40, 3), ring(40)
    result = model(x, operator, spectrum=model.precompute_spectrum(operator), return_result=True)
    assert result.solve_mode == "closed_form"
    assert_close(result.state, exact(operator, model.factor, 0.8, model.source(x)))
    order = torch.randperm(40)
    for other in (operator[order][:, order], 0.99 * operator):
        with pytest.raises(ValueError, match="does not belong"):
            model(x, operator, spectrum=model.precompute_spectrum(other))
    with pytest.raises(ValueError, match=r"shape \(40\)"):
        model(x, operator, spectrum=model.precompute_spectrum(ring(5)))


def test_auto_chooses_by_cost():
    for nodes, mode in ((10, "closed_form"), (2000, "iterative")):
        assert Eignn(3, 4, 2)(torch.randn(nodes, 3), ring_edges(nodes), return_result=True).solve_mode == mode


def test_a_closed_form_that_cannot_fit_is_refused():
    nodes = 400_000
    with pytest.raises(MemoryError, match="iterative"):
        Eignn(1, 1, 1, solve_mode="closed_form")(torch.ones(nodes, 1), ring_edges(2))
    with pytest.raises(MemoryError, match="GB"):
        silva.make_eignn_chain_dataset(nodes=nodes)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options",
    [
        {"solver": "picard", "backward_mode": "unrolled"},
        {"backward_mode": "unrolled"},
        {"solver": "anderson", "backward_solver": "gmres"},
    ],
    ids=str,
)
def test_a_chosen_method_runs_and_agrees(mode, options):
    model, x = Eignn(3, 4, 2, solve_mode=mode, config=silva.SolverConfig(**options)), torch.randn(8, 3)
    result = model(x, ring(8), return_result=True)
    assert_same_with_gradients(result.state, exact(ring(8), model.factor, 0.8, model.source(x)), model.factor)
    assert (result.solver_result.iterations > 0) == (mode == "iterative")


@pytest.mark.parametrize("mode", ["auto", "iterative"])
def test_a_budget_is_that_many_layers_from_the_given_state(mode):
    config = silva.SolverConfig(max_iter=2, backward_mode="unrolled", on_failure="ignore")
    model, x, z0 = Eignn(3, 4, 2, solve_mode=mode, config=config), torch.randn(8, 3), torch.randn(8, 4)
    expected = z0
    for _ in range(2):
        expected = 0.8 * ring(8) @ expected @ model.channel_operator() + model.source(x)
    result = model(x, ring(8), z0=z0, return_result=True)
    assert_same_with_gradients(result.state, expected, model.factor)
    assert result.solve_mode == "iterative"


@pytest.mark.parametrize("mode", ["auto", *MODES])
def test_with_fast_paths_off_there_is_no_closed_form_or_series(mode):
    with fast_paths_off():
        result = Eignn(3, 4, 2, solve_mode=mode)(torch.randn(8, 3), ring(8), return_result=True)
        result.output.sum().backward()
    assert result.solve_mode == "iterative"
    assert min(result.solver_result.iterations, result.solver_result.backward.iterations) > 3


def test_a_pruned_factor_is_read_as_it_is_now():
    model, x = Mgnni(3, 4, 2), torch.randn(8, 3)
    prune.l1_unstructured(model.factors, "0", 0.3)
    stored, mask = getattr(model.factors, "0_orig"), getattr(model.factors, "0_mask")
    stored.data.normal_()
    state = model(x, ring(8), return_result=True).scale_states[0]
    assert_same_with_gradients(state, exact(ring(8), stored * mask, 0.8, model.source(x)), stored)


def test_any_start_gives_the_same_answer():
    model, x = Mgnni(3, 4, 2), torch.randn(8, 3)
    cold = model(x, ring(8), return_result=True)
    for starts in (cold.scale_states, [None, 100 * torch.randn(8, 4)]):
        assert_close(model(x, ring(8), initial_states=starts), cold.output)
    with pytest.raises(ValueError, match="must hold 2 states"):
        model(x, ring(8), initial_states=cold.scale_states[:1])


@pytest.mark.parametrize("build", [ring, directed])
def test_mgnni_is_the_attention_weighted_sum_of_exact_scales(build):
    model, x, operator = Mgnni(3, 10, 2, scales=(1, 2, 3), attention_dim=5), torch.randn(8, 3), build(8)
    result = model(x, operator.requires_grad_(), return_result=True)
    pairs = list(zip(model.factors, (1, 2, 3), strict=True))
    states = torch.stack([exact(operator, f, 0.8, model.source(x), hops) for f, hops in pairs], 1)
    weights = (model.attention_projection(states).tanh() @ model.attention_query).softmax(1)
    truth = model.readout((weights[..., None] * states).sum(1))
    assert_same_with_gradients(result.output, truth, [operator, *model.parameters()])
    assert_close(result.attention_weights, weights)
    assert_close(
        result.margins, 1 - 0.8 * torch.stack([torch.linalg.eigvalsh(gram(f))[-1] for f, _ in pairs])
    )


def test_graph_source_and_mean_fusion():
    model = Mgnni(8, 4, 2, graph_source=nn.Bilinear(3, 8, 4), fusion="mean")
    x, operator = torch.randn(8, 3), ring(8)
    injection = model.graph_source(x, operator)
    states = [exact(operator, model.factors[i], 0.8, injection, i + 1) for i in range(2)]
    assert_same_with_gradients(model(x, operator), model.readout(sum(states) / 2), list(model.parameters()))
    # Checkpoints that also hold an unused source and attention still load strictly.
    model.load_state_dict(Mgnni(8, 4, 2).state_dict() | model.state_dict())


@pytest.mark.parametrize("model_class", [Eignn, Mgnni])
def test_graphs_in_a_batch_do_not_affect_each_other(model_class):
    model, x, parts = model_class(3, 4, 2), torch.randn(11, 3), (ring(5), directed(6))
    alone = torch.cat([model(rows, part) for rows, part in zip(x.split([5, 6]), parts, strict=True)])
    assert_close(model(x, torch.block_diag(*parts).to_sparse()), alone)


@pytest.mark.parametrize("model_class", [Eignn, Mgnni])
def test_low_precision(model_class):
    model, x, edges = model_class(3, 4, 2).float(), torch.randn(8, 3).float(), ring_edges(8)
    expected = model(x, edges)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(x, edges)
    mixed.sum().backward()
    for output in (mixed, model.bfloat16()(x.bfloat16(), edges)):
        assert_close(output.float(), expected, rtol=0.05, atol=0.05)


def test_a_warm_start_with_a_small_residual_but_a_large_error_is_corrected():
    model = Eignn(3, 1, 2, gamma=0.9995, solve_mode="iterative")
    x = torch.randn(8, 3)
    truth = exact(ring(8), model.factor, model.gamma, model.source(x)).detach()
    state = model.float()(x.float(), ring(8).float(), z0=1.015 * truth.float(), return_result=True).state
    assert_close(state.double(), truth, rtol=2e-3, atol=0)


def test_a_signal_is_exact_far_along_a_chain():
    model = Eignn(1, 1, 1, source=nn.Identity(), readout=nn.Identity()).float()
    output = model(torch.eye(90, 1).float(), torch.ones(89).diag(1).float())
    assert_close(output[:, 0].double(), 0.8 ** torch.arange(90), rtol=1e-4, atol=0)


def test_a_gamma_at_its_upper_limit_still_converges():
    model, x = Eignn(3, 1, 2, gamma=1 - 1e-7, solve_mode="iterative"), torch.randn(8, 3)
    truth = exact(ring(8), model.factor, model.gamma, model.source(x))
    assert_close(model(x, ring(8), return_result=True).state, truth, rtol=1e-2, atol=0)


@pytest.mark.parametrize(
    ("model_class", "options"),
    [
        (Eignn, {"gamma": 1.0}),
        (Eignn, {"solve_mode": "direct"}),
        (Eignn, {"gram_epsilon": 0}),
        (Mgnni, {"scales": ()}),
        (Mgnni, {"scales": (1, 1)}),
        (Mgnni, {"scales": (0, 1)}),
        (Mgnni, {"attention_dim": 3, "fusion": "mean"}),
        (Mgnni, {"graph_source": nn.Identity(), "source": nn.Identity()}),
    ],
)
def test_bad_arguments_are_named(model_class, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        model_class(3, 4, 2, **options)
