"""The nonlinear graph families, against dense float64 algebra."""

from functools import partial

import pytest
import scipy.optimize
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import silva_networks as silva

FAMILIES = ["ignn", "mignn", "pgcn_deq"]
WITH_LINEAR = [*FAMILIES, "eignn", "mgnni"]


def build(family, **options):
    return silva.silva_equilibrium_model(family, **{"in_dim": 3, "state_dim": 4, "out_dim": 2, **options})


def ring(nodes):
    forward = torch.stack((torch.arange(nodes), torch.arange(nodes).roll(1)))
    return torch.cat((forward, forward.flip(0)), 1)


def star(leaves):
    return torch.stack((torch.zeros(leaves, dtype=torch.int64), torch.arange(1, leaves + 1)))


def incoming(edges, nodes, weights=None):
    weights = torch.ones(edges.shape[1]) if weights is None else weights
    return torch.zeros(nodes, nodes).index_put((edges[1], edges[0]), weights, accumulate=True)


def normalised(matrix):
    root = torch.where(matrix.sum(1) > 0, matrix.sum(1), 1).rsqrt()
    return root[:, None] * matrix * root


def root_of(function, shape):
    def residual(flat):
        z = torch.from_numpy(flat).view(shape)
        return (function(z) - z).detach().flatten().numpy()

    found = scipy.optimize.root(residual, torch.zeros(shape).flatten().numpy(), tol=1e-12)
    assert abs(found.fun).max() < 1e-10
    return torch.from_numpy(found.x).view(shape)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_of_a_graph_gives_one_answer(family):
    model, x, edges, weights = build(family), torch.randn(12, 3), ring(11)[:, 3:], 0.5 + torch.rand(19)
    expected, matrix = model(x, edges, edge_weight=weights), incoming(edges, 12, weights).T
    assert_close(model(x, edges.int(), edge_weight=weights), expected)
    for form in (matrix, matrix.to_sparse(), matrix.to_sparse_csr(), silva.SILVAGraph(edges, 12, weights)):
        assert_close(model(x, form), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_edges_no_nodes_and_low_precision(family):
    model, x, none = build(family), torch.randn(20, 3), torch.zeros(2, 0, dtype=torch.int64)
    assert_close(model(x, none)[:1], model(x[:1], none), rtol=1e-3, atol=1e-4)
    assert model(x[:0], none, return_result=True).output.shape == (0, 2)
    expected = model(x, ring(20))
    with torch.autocast("cpu"):
        mixed = model(x, ring(20))
    mixed.sum().backward()
    for output in (mixed, model.bfloat16()(x.bfloat16(), ring(20))):
        assert_close(output.float(), expected, rtol=0.1, atol=0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_relabelling_nodes_and_edges_relabels_the_output(family, float64):
    model, x, edges = build(family), torch.randn(10, 3), torch.randint(10, (2, 25))
    fields = {"edge_weight": torch.rand(25)} | ({"edge_velocity": torch.randn(25)} if "pg" in family else {})
    nodes, order = torch.randperm(10), torch.randperm(25)
    moved = model(x[nodes], nodes.argsort()[edges[:, order]], **{k: v[order] for k, v in fields.items()})
    assert_close(moved, model(x, edges, **fields)[nodes])


@pytest.mark.parametrize("family", WITH_LINEAR)
def test_a_state_made_in_blocks_gives_the_same_gradients(family, monkeypatch):
    model, x, edges = build(family, state_dim=20), torch.randn(40, 3), ring(40)
    fields = {"edge_velocity": torch.randn(80)} if family == "pgcn_deq" else {}

    def gradients():
        return torch.autograd.grad(model(x, edges, **fields).square().mean(), list(model.parameters()))

    expected = gradients()
    monkeypatch.setattr("silva_networks.operators.sparse._BLOCK", 56)
    assert_close(gradients(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", WITH_LINEAR)
def test_vmap_over_graphs(family, float64):
    model, x = build(family), torch.randn(12, 3)
    half = torch.randint(12, (3, 2, 9))
    graphs = torch.cat((half, half.flip(1)), 2)
    outputs = torch.func.vmap(lambda edges: model(x, edges))(graphs)
    assert_close(outputs, torch.stack([model(x, edges) for edges in graphs]))
    with pytest.raises(ValueError, match="from 0 to 11"):
        torch.func.vmap(lambda edges: model(x, edges))(graphs + 12)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("family", ["mignn", "eignn"])
def test_every_form_of_a_graph_can_be_transformed_and_then_used_again(family, float64):
    model, x, matrix = build(family), torch.randn(20, 3), incoming(ring(20), 20) / 2
    expected = torch.autograd.functional.jvp(lambda x: model(x, matrix), x, x)
    for form in (matrix, matrix.to_sparse(), matrix.to_sparse_csr(), silva.SILVAGraph(matrix)):
        assert_close(torch.func.jvp(partial(lambda form, x: model(x, form), form), (x,), (x,)), expected)
        assert_close(model(x, form), expected[0])


def test_an_exported_program_takes_other_graphs():
    model, x, batch = build("pgcn_deq", task="graph"), torch.randn(12, 3), torch.arange(12) // 6
    fields = {"edge_weight": torch.rand(24), "batch": batch}
    free = torch.export.Dim.DYNAMIC
    shapes = {"x": {0: free}, "edge_index": {1: free}, "edge_weight": {0: free}, "batch": {0: free}}
    program = torch.export.export(model, (x, ring(12)), fields, dynamic_shapes=shapes).module()
    x, edges = torch.randn(15, 3), torch.randint(15, (2, 40))
    fields = {"edge_weight": torch.rand(40), "batch": torch.arange(15) // 4}
    assert_close(program(x, edges, **fields), model(x, edges, **fields), rtol=1e-3, atol=1e-4)
    with pytest.raises(RuntimeError, match="must not be negative"):
        program(x, edges, **fields | {"edge_weight": -torch.ones(40)})
    with pytest.raises(RuntimeError, match="nodes that exist"):
        program(x, edges + 1000, **fields)


@pytest.mark.parametrize("pooling", ["mean", "sum", "max"])
@pytest.mark.parametrize(("family", "options"), [("ignn", {"normalization": "none"}), ("pgcn_deq", {})])
def test_a_graph_does_not_depend_on_its_batch_mates(family, options, pooling, float64):
    model, x = build(family, task="graph", pooling=pooling, **options), torch.randn(11, 3)
    small, dense = ring(5), torch.ones(6, 6).nonzero().T
    both = model(x, torch.cat((small, dense + 5), 1), batch=(torch.arange(11) >= 5).long())
    assert_close(both, torch.cat((model(x[:5], small), model(x[5:], dense))))


@pytest.mark.parametrize("family", WITH_LINEAR)
def test_a_faint_graph_is_solved_and_reported_on_its_own_beside_a_loud_one(family):
    model = build(family)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.zero_()
    x = torch.cat((1e-5 * torch.randn(6, 3), 1e3 * torch.randn(6, 3))).requires_grad_()
    edges = torch.cat((ring(6), ring(6) + 6), 1)
    result = model(x, edges, batch=torch.arange(12) // 6, return_result=True)
    (gradient,) = torch.autograd.grad(result.state[:6].sum() + 1e8 * result.state[6:].sum(), x)
    faint = x[:6].detach().double().requires_grad_()
    alone = model.double()(faint, ring(6), return_result=True).state
    assert_close(result.state[:6], alone.float(), rtol=1e-3, atol=1e-9)
    assert_close(gradient[:6], torch.autograd.grad(alone.sum(), faint)[0].float(), rtol=1e-3, atol=1e-4)
    for solve in result.solver_results if family == "mgnni" else [result.solver_result]:
        assert solve.sample_iterations.shape == solve.backward.sample_iterations.shape == (2,)


@pytest.mark.parametrize(("family", "options"), [("ignn", {"normalization": "none"}), ("eignn", {})])
def test_a_batch_whose_graphs_are_joined_is_solved_as_one(family, options, float64):
    model = build(family, **options)
    x = torch.randn(9, 3)
    edges = torch.cat((ring(9), star(8), star(8).flip(0)), 1)
    assert_close(model(x, edges, batch=torch.arange(9) // 3), model(x, edges))


@pytest.mark.parametrize("family", ["ignn", "eignn", "mgnni"])
def test_an_overridden_equation_is_the_one_solved_and_has_no_certificate(family):
    model = build(family)
    model.equation = lambda z, injection, *_: z / 2 + injection
    x = torch.randn(6, 3)
    result = model(x, ring(6), return_result=True)
    source = model.input_projection if family == "ignn" else model.source
    assert_close(result.state, 2 * source(x), rtol=1e-4, atol=1e-4)
    name = {"ignn": "contraction_certificate", "eignn": "denominator_margin", "mgnni": "margins"}[family]
    assert getattr(result, name) is None


@pytest.mark.parametrize("family", [*FAMILIES, "silva_layer"])
def test_trains_in_a_pytorch_geometric_loop(family):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    def example(nodes):  # The label depends on the neighbours alone.
        x = torch.randn(nodes, 3)
        return Data(x, ring(nodes), y=(x[:, 0].roll(1) + x[:, 0].roll(-1) > 0).long())

    if family == "silva_layer":
        model = silva.SILVALayer(3, 8, local="graph", global_term="mean")
    else:
        model = build(family, state_dim=8)
    optimizer, correct = torch.optim.Adam(model.parameters(), lr=0.08), []
    for data in DataLoader([example(20 + index % 7) for index in range(75)], batch_size=3, shuffle=True):
        optimizer.zero_grad()
        logits = model(data.x, data.edge_index, batch=data.batch)[:, :2]
        nn.functional.cross_entropy(logits, data.y).backward()
        optimizer.step()
        correct.append((logits.argmax(1) == data.y).float().mean())
    assert sum(correct[-5:]) / 5 > 0.7


class TestImplicitGraph:
    def test_solves_its_equation(self, float64):
        model, x, edges = build("ignn"), torch.randn(6, 3), torch.tensor([[0, 1, 2, 2, 3], [1, 2, 0, 0, 4]])
        model.project_recurrent_norm(0.5)
        weight, p = model.state_projection.weight, normalised(incoming(edges, 6) + torch.eye(6))
        assert_close(torch.linalg.matrix_norm(weight, 2), torch.tensor(0.5))
        expected = root_of(lambda z: torch.relu(p @ z @ weight.T + model.input_projection(x)), (6, 4))
        result = model(x, edges, return_result=True)
        assert_close(result.state, expected)
        assert_close(model.transition(expected, x, edges), expected)
        assert_close(result.contraction_certificate, torch.tensor(0.5))

    @pytest.mark.parametrize("bias", [False, True])
    def test_large_weights_on_an_unnormalised_ring_are_rescaled(self, bias, float64):
        projection = nn.Linear(4, 4, bias=bias)
        model, x = build("ignn", normalization="none", state_projection=projection), torch.randn(8, 3)
        projection.weight.data = 10 * torch.eye(4)
        result = model(x, ring(8), return_result=True)
        assert_close(result.recurrent_scale, torch.full((8,), 0.99 / 20))
        messages = 0.99 / 20 * incoming(ring(8), 8) @ projection(result.state)
        assert_close(result.state, torch.relu(messages + model.input_projection(x)))
        result.output.sum().backward()
        assert projection.weight.grad.isfinite().all()
        assert torch.equal(projection.weight, 10 * torch.eye(4))

    @pytest.mark.filterwarnings("ignore::FutureWarning")
    @pytest.mark.parametrize(
        "derive",
        [
            lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
            nn.utils.weight_norm,
            parametrizations.weight_norm,
        ],
    )
    def test_a_derived_weight_is_rescaled_and_certified_as_it_is_now(self, derive, float64):
        model = build("ignn")
        layer = derive(model.state_projection)
        x = torch.randn(8, 3)
        p = (incoming(ring(8), 8) + torch.eye(8)) / 3
        for _ in range(2):
            for parameter in layer.parameters():
                parameter.data *= 3  # As an optimiser does.
            result = model(x, ring(8), return_result=True)
            weight = layer(torch.eye(4)).T
            weight = 0.99 * weight / torch.linalg.matrix_norm(weight, 2)
            z = torch.zeros(8, 4)
            for _ in range(200):
                z = torch.relu(p @ z @ weight.T + model.input_projection(x))
            assert_close(result.state, z)
            assert_close(result.contraction_certificate, torch.tensor(0.01))
            assert_close(*(torch.autograd.grad(v.sum(), layer.parameters()) for v in (result.state, z)))

    def test_a_subclass_of_linear_is_rescaled_by_what_it_computes(self, float64):
        class Adapted(nn.Linear):
            def forward(self, z):
                return super().forward(z) + 3 * z

        merged = build("ignn", activation=torch.tanh)
        model = build("ignn", activation=torch.tanh, state_projection=Adapted(4, 4, bias=False))
        model.load_state_dict(merged.state_dict())
        merged.state_projection.weight.data += 3 * torch.eye(4)
        x = torch.randn(8, 3)
        result = model(x, ring(8), return_result=True)
        assert_close(result.output, merged(x, ring(8)))
        assert result.contraction_certificate is None

    def test_only_what_is_known_to_contract_is_certified(self):
        def certificate(model):
            return model(torch.randn(8, 3), ring(8), return_result=True).contraction_certificate

        model = build("ignn", activation=nn.LeakyReLU())
        assert certificate(model) > 0
        model.state_projection.register_forward_hook(lambda _, __, output: output / 2)
        assert certificate(model) is None
        assert certificate(build("ignn", activation=nn.GELU())) is None

    def test_a_transition_module_replaces_the_map(self):
        class Halve(nn.Module):
            def forward(self, z, x, edge_index, edge_weight):
                return 0.5 * z + x * edge_weight[0]

        model, x = build("ignn", state_dim=3, transition_module=Halve()), torch.randn(4, 3)
        state = model(x, ring(4), edge_weight=torch.full((8,), 3.0), return_result=True).state
        assert_close(state, 6 * x, rtol=1e-4, atol=1e-4)
        with pytest.raises(ValueError, match="not both"):
            build("ignn", transition_module=Halve(), input_projection=nn.Identity())


class TestMonotoneGraph:
    @staticmethod
    def true_margin(model, edges, nodes):
        g = (torch.eye(nodes) - normalised(incoming(edges, nodes))) / 2
        product = torch.kron(g, model.transition.channel_weight().detach())
        return 1 - torch.linalg.eigvalsh(product + product.T)[-1] / 2

    @pytest.mark.parametrize("step_size", [None, 0.1])
    @pytest.mark.parametrize("activation", [torch.relu, torch.tanh])
    @pytest.mark.parametrize("splitting", ["auto", "forward_backward", "peaceman_rachford"])
    def test_each_splitting_solves_the_equation_and_its_adjoint(
        self, splitting, activation, step_size, float64
    ):
        transition = silva.SILVAMonotoneGraphTransition(
            3, 4, margin=0.3, step_size=step_size, activation=activation
        )
        transition.c_factor.data *= 4
        transition.skew_factor.data *= 15
        model, x = build("mignn", transition=transition, splitting=splitting), torch.randn(6, 3)
        g = (torch.eye(6) - incoming(ring(6), 6) / 2) / 2
        weight, injection = transition.channel_weight().detach(), transition.source(x).detach()
        expected = root_of(lambda z: activation(g @ z @ weight.T + injection), (6, 4))
        result = model(x, ring(6), return_result=True)
        assert_close(result.state, expected)
        assert_close(transition(expected, x, ring(6)), expected)
        assert splitting in ("auto", result.splitting)
        assert 0.3 <= result.monotonicity_certificate <= self.true_margin(model, ring(6), 6) + 1e-12

        slope = ((expected > 1e-9).double() if activation is torch.relu else 1 - expected**2).flatten().diag()
        jacobian = torch.linalg.solve(torch.eye(24) - slope @ torch.kron(g, weight), slope)
        result.state.sum().backward()
        assert_close(transition.source.bias.grad, jacobian.sum(0).view(6, 4).sum(0))

    @pytest.mark.parametrize("splitting", ["forward_backward", "peaceman_rachford"])
    def test_the_splittings_converge_without_acceleration(self, splitting):
        config = silva.SolverConfig(
            solver="picard", backward_solver="picard", max_iter=900, backward_max_iter=900
        )
        model = build("mignn", margin=0.5, splitting=splitting, config=config)
        model.transition.c_factor.data *= 8
        model.transition.skew_factor.data *= 30
        result = model(torch.randn(8, 3), ring(8), return_result=True)
        result.output.sum().backward()
        assert result.solver_result.converged
        assert result.solver_result.backward.converged

    def test_strong_weights_on_a_bipartite_graph_take_few_steps(self):
        model = build("mignn", state_dim=16)
        model.transition.c_factor.data *= 4
        model.transition.skew_factor.data *= 25
        result = model(torch.randn(30, 3), ring(30), return_result=True)
        assert result.splitting == "peaceman_rachford"
        assert result.solver_result.evaluations < 120

    @pytest.mark.parametrize("mode", ["implicit", "unrolled"])
    def test_weights_just_too_strong_for_plain_steps(self, mode):
        model, x = build("mignn", config=silva.SolverConfig(backward_mode=mode)), torch.randn(8, 3)
        model.transition.c_factor.data = 1.5 * torch.eye(4)
        model.transition.source.bias.data.fill_(10)  # Every unit is active, so nothing damps the steps.
        result = model(x, ring(8), return_result=True)
        result.output.sum().backward()
        assert_close(model.transition(result.state, x, ring(8)), result.state, rtol=1e-3, atol=1e-3)

    def test_the_certificate_includes_a_directed_graph_and_an_ill_posed_problem_is_refused(self, float64):
        model, x = build("mignn"), torch.randn(65, 3)
        result = model(x, star(64), return_result=True)
        assert result.monotonicity_certificate <= self.true_margin(model, star(64), 65) < 0
        assert result.weighted_certificate > 0  # A star has no cycle, so its solution is unique anyway.
        assert_close(model.transition(result.state, x, star(64)), result.state)
        model.transition.skew_factor.data *= 100
        cycle = ring(65)[:, :65]
        assert self.true_margin(model, cycle, 65) < 0
        with pytest.raises(ValueError, match=r"directed.*certificate is -"):
            model(x, cycle)

    def test_each_graph_of_a_batch_is_certified_on_its_own(self, float64):
        model = build("mignn")
        model.transition.skew_factor.data *= 40  # Too strong for a directed cycle.
        x = torch.randn(12, 3)
        batch = torch.arange(12) // 6
        alone = torch.cat((model(x[:6], ring(6)), model(x[6:], star(5))))
        assert_close(model(x, torch.cat((ring(6), star(5) + 6), 1), batch=batch), alone)
        with pytest.raises(ValueError, match="directed"):
            model(x, torch.cat((ring(6), ring(6)[:, :6] + 6), 1), batch=batch)

    def test_gradients_reach_the_weights_of_directed_edges(self, float64):
        model, x, edges = build("mignn", margin=0.5), torch.randn(5, 3), torch.randint(5, (2, 6))
        weights = (0.5 + torch.rand(6)).requires_grad_()
        assert torch.autograd.gradcheck(
            lambda w: model(x, edges, edge_weight=w), weights, eps=1e-4, fast_mode=True
        )

    def test_the_low_rank_operator_is_its_matrix(self, float64):
        model, x = build("mignn", state_dim=16, operator_rank=2), torch.randn(5, 3)
        transition, values = model.transition, torch.randn(2, 3, 16)
        c, left, right = transition.c_factor, transition.skew_left, transition.skew_right
        weight = 0.9 * torch.eye(16) - c @ c.T + left @ right.T - right @ left.T
        assert_close(transition.channel_weight(), weight)
        assert_close(transition.apply_channel_weight(values), values @ weight.T)
        assert_close(
            transition.monotonicity_certificate(), 1 - torch.linalg.eigvalsh(weight + weight.T)[-1] / 2
        )
        result = model(x, ring(5), return_result=True)
        field = silva.normalized_laplacian_field(result.state, ring(5))
        assert_close(result.state, torch.relu(field @ weight.T + transition.source(x)))
        assert_close(result.monotonicity_certificate, torch.tensor(0.1))

    def test_represents_the_chain_data_exactly(self, float64):
        data = silva.make_monotone_chain_dataset(diffusion=0.5, dtype=torch.float64)
        transition = silva.SILVAMonotoneGraphTransition(1, 1, margin=0.5, activation=nn.Identity())
        transition.source = nn.Identity()
        transition.c_factor.data.fill_(1)
        model = silva.SILVAMonotoneGraphEquilibrium(1, 1, 1, transition=transition, readout=nn.Identity())
        assert_close(model(data.source, data.edge_index), data.target)

    def test_a_subclass_is_solved_as_it_stands_and_inherits_no_certificate(self, float64):
        class Shifted(silva.SILVAMonotoneGraphTransition):
            def channel_weight(self):
                return 0.3 * torch.eye(self.state_dim)

        transition = Shifted(3, 8, margin=0.9, operator_rank=1)
        x = torch.randn(6, 3)
        result = build("mignn", state_dim=8, transition=transition)(x, ring(6), return_result=True)
        field = silva.normalized_laplacian_field(result.state, ring(6))
        assert_close(result.state, torch.relu(0.3 * field + transition.source(x)))
        assert result.monotonicity_certificate is result.weighted_certificate is None
        assert_close(transition.monotonicity_certificate(), torch.tensor(0.7))
        assert_close(transition.monotonicity_lower_bound(), torch.tensor(0.7))

    def test_a_transition_and_certificate_of_ones_own(self):
        class Halve(nn.Module):
            def forward(self, state, inputs, edge_index, edge_weight):
                return 0.5 * state + inputs

        model = build("mignn", state_dim=3, transition=Halve(), certificate=lambda: torch.tensor(0.5))
        result = model(x := torch.randn(4, 3), ring(4), return_result=True)
        assert_close(result.state, 2 * x, rtol=1e-4, atol=1e-4)
        assert result.monotonicity_certificate == 0.5
        with pytest.raises(ValueError, match="margin belongs"):
            build("mignn", transition=Halve(), margin=0.5)


class TestPhysicsGraph:
    def test_the_fields_follow_their_definitions(self):
        edges = torch.tensor([[0, 0, 1, 2, 2], [1, 1, 2, 2, 0]])  # A duplicate, a loop, and node 3 alone.
        z, weight, velocity = torch.randn(4, 2), torch.rand(5), torch.randn(5)
        expected = torch.zeros(2, 4, 2)
        for (i, j), w, v in zip(edges.T, weight, velocity, strict=True):
            expected[:, j] += torch.stack((w * (z[i] - z[j]), v * (z[j] - z[i]))) / (edges[1] == j).sum()
        fields = silva.graph_convection_diffusion(z, edges, edge_weight=weight, edge_velocity=velocity)
        assert_close(torch.stack(fields), expected)
        assert not silva.graph_convection_diffusion(z, edges)[1].any()
        with pytest.raises(ValueError, match="must not be negative"):
            silva.graph_convection_diffusion(z, edges, edge_weight=-weight)

    @pytest.mark.parametrize("hooked", [False, True])
    def test_represents_the_transport_data_exactly(self, hooked, float64):
        scales = {"reaction_scale": 0.1, "diffusion_scale": 0.3, "advection_scale": 0.2}
        data = silva.make_graph_transport_dataset(**scales, dtype=torch.float64)
        transition = silva.SILVAGraphConvectionDiffusion(3, 1, **scales, activation=nn.Identity())
        model = silva.SILVAPhysicsGuidedGraphDEQ(3, 1, 1, transition=transition, readout=nn.Identity())
        weights = {f"{name}.weight": torch.ones(1, 1) for name in ("reaction", "diffusion", "advection")}
        weights |= {"source.weight": torch.eye(1, 3), "source.bias": torch.zeros(1)}
        model.load_state_dict({f"transition_module.{key}": value for key, value in weights.items()})
        if hooked:
            transition.advection.register_forward_hook(lambda *_: None)
        output = model(
            data.x, data.edge_index, edge_weight=data.edge_weight, edge_velocity=data.edge_velocity
        )
        assert_close(output, data.target)
        assert data.equation_residual(output).abs().max() < 1e-8
