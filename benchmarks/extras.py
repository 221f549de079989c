"""Measurements that `make bench` leaves out unless asked for `extra`."""

import copy
import resource
from functools import partial
from itertools import product
from unittest.mock import patch

import measure
import torch
import workloads
from cases import CASES
from families import SIZES, Bench
from measure import on_device, peak_megabytes, race, relative_error, timed
from peers import Setting, load_peer
from torch import nn
from torch.nn import functional as F

import silva_networks as silva
from silva_networks._torch import kernels


def graph_step(family, nodes):
    """One step with Adam from plain tensors. Memory is the whole process's, with PyTorch and the data."""
    torch.manual_seed(0)
    sizes = {"in_dim": workloads.NODE_FEATURES, "state_dim": 32, "out_dim": workloads.CLASSES}
    model = silva.silva_equilibrium_model(family, **sizes).to(measure.device)
    optimizer = torch.optim.Adam(model.parameters())

    def step(nodes):
        inputs = torch.randn(nodes, workloads.NODE_FEATURES), workloads.random_edges(nodes)
        fields = {"edge_velocity": torch.randn(inputs[1].shape[1])} if family == "pgcn_deq" else {}
        inputs, fields, labels = on_device((inputs, fields, torch.randint(workloads.CLASSES, (nodes,))))

        def update():
            F.cross_entropy(model(*inputs, **fields), labels).backward()
            optimizer.step()

        return timed(update)[0]

    step(100)  # Loads the kernels, which is not the step's cost.
    return {"seconds": step(nodes), "gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def budget_memory(solver):
    """Forward and backward on a state of 4 MB, whose rates outlast either budget at a tolerance of zero."""
    rates = 1 - torch.logspace(-4, 0, 1024, dtype=torch.float64, device=measure.device)
    x = torch.randn(512, 1024, dtype=torch.float64, device=measure.device, requires_grad=True)
    options = {"solver": solver, "backward_solver": solver, "on_failure": "ignore", "anderson_batch_dims": 1}

    def step(budget):
        config = silva.SolverConfig(max_iter=budget, backward_max_iter=budget, tol=0.0, **options)
        result = silva.solve_equilibrium(lambda z, x: rates * z + x, torch.zeros_like(x), config, args=(x,))
        torch.autograd.grad(result.z.sum(), x)
        assert result.iterations == result.backward.iterations == budget

    return {f"mb_{budget}": peak_megabytes(partial(step, budget)) for budget in (20, 500)}


@torch.no_grad()
def delta_inference(coupling, batch, threshold, width=2048):
    """An eighth of the coordinates have a strong self-weight. The other weights are dense, at `coupling`
    times their default size; through them the slow coordinates keep the fast ones moving."""
    torch.manual_seed(0)
    recurrent = nn.Linear(width, width)
    model = silva.SILVADeltaEquilibrium(64, width, 10, recurrent=recurrent, delta_threshold=threshold).eval()
    slow = torch.randperm(width)[: width // 8]
    recurrent.weight.mul_(coupling).diagonal()[slow] = torch.linspace(0.5, 0.9, len(slow))
    model.source.weight.mul_(0.2)
    model, x = model.to(measure.device), on_device(torch.randn(batch, 64))
    truth = copy.deepcopy(model).double()(x.double(), use_delta=False)
    error = relative_error([model(x)], [truth])

    def loosened(solver):
        """The uncached solve at the loosest tolerance that is as accurate."""
        other = copy.copy(model)
        for exponent in range(8, 25):
            other.config = silva.SolverConfig(solver=solver, tol=10 ** (-exponent / 4))
            if relative_error([other(x, use_delta=False)], [truth]) <= error:
                break
        return lambda: other(x, use_delta=False)

    cached, plain, *loose = race(
        lambda: model(x), lambda: model(x, use_delta=False), *map(loosened, ("auto", "anderson"))
    )
    return {"ms": 1e3 * cached, "error": error, "ratio": plain / cached, "equal_ratio": min(loose) / cached}


def _vectors(options):
    return [torch.randn(16, 5, 6, 7) if options.get("operator") == "conv2d" else torch.randn(16, 5)], {}


def _operator(options):
    """A weighted graph, which is directed unless the closed form is asked for."""
    graph = F.normalize(torch.rand(40, 40) ** 8, p=1)
    symmetric = options.get("solve_mode") == "closed_form"
    return [torch.randn(40, 5), (graph + graph.T) / 2 if symmetric else graph], {}


def _two_flows(_):
    edges = torch.randint(20, (2, 80)) + 20 * (torch.arange(80) % 2)
    fields = {"edge_weight": torch.rand(80), "edge_velocity": torch.randn(80)}
    return [torch.randn(40, 5), edges], fields | {"batch": torch.arange(40) // 20}


# The inputs, and the constructor's options.
CHECKPOINTS = {
    "mondeq": (_vectors, [{"step_size": 0.25}, {"splitting": "peaceman_rachford"}]),
    "pcdeq": (
        _vectors,
        [
            {"variant": variant, "activation": sigma, "operator": operator, "weight_parameterization": kind}
            for variant, sigma in ((1, "tanh"), (1, "softsign"), (1, "relu6"), (2, "sigmoid"))
            for operator in ("linear", "conv2d")
            for kind in ("softplus", "projected", "source_weight_norm")
        ],
    ),
    "nemon": (_vectors, [{}, {"one_sided_bound": 0.8}, {"averaging": 0.2}, {"activation": torch.tanh}]),
    "deltadeq": (_vectors, [{}, {"activation": torch.relu}]),
    "eignn": (
        _operator,
        [{"solve_mode": "closed_form", "learnable_gamma": True}, {"solve_mode": "iterative", "gamma": 0.9}],
    ),
    "mgnni": (_operator, [{"scales": (1, 2, 3), "attention_dim": 5}, {"fusion": "mean"}]),
    "pgcn_deq": (_two_flows, [{}, *({"task": "graph", "pooling": kind} for kind in ("mean", "sum", "max"))]),
}


@torch.no_grad()
def checkpoint_agreement(family):
    """Our defaults against the peer solved tightly, on its own perturbed weights."""
    torch.manual_seed(0)
    (inputs_for, variants), gaps = CHECKPOINTS[family], []
    tight = Setting("picard", "picard", tol=1e-7).config(batch_dims=0)
    for options in variants:
        ours = silva.silva_equilibrium_model(family, in_dim=5, state_dim=8, out_dim=3, **options)
        its = getattr(load_peer("silva_networks"), type(ours).__name__)(5, 8, 3, config=tight, **options)
        for parameter in its.parameters():
            if options.get("weight_parameterization") == "projected":
                parameter.clamp_(min=0)  # It starts below zero, where no weight would count.
            parameter.add_(0.05 * torch.randn_like(parameter))
        ours.load_state_dict(its.state_dict())
        inputs, keywords = inputs_for(options)
        for mode in (True, False):
            mine, theirs = (model.train(mode)(*inputs, **keywords) for model in (ours, its))
            gaps.append(float((mine - theirs).abs().max()))
    return {"configurations": len(variants), "gap": max(gaps)}


def kernel_gain(make_step):
    """A training step's time with PyTorch's usual kernels over that with ours, where we have any."""
    step = make_step()
    usual, ours = race(patch.object(kernels, "ENABLED", False)(step), step, budget=1)
    return {"ratio": usual / ours} if kernels.ENABLED else None


def _family_step(case, size):
    bench = Bench(case)
    return bench.ours("train", bench.trained, bench.batch(size))


def jobs():
    steps = {
        f"{case.name}/{size}": partial(_family_step, case, size)
        for case in CASES
        for size in SIZES
        if case.name in ("mondeq", "silva_layer")
    }
    yield {f"extra/kernels/{name}": partial(kernel_gain, step) for name, step in steps.items()}
    for family, nodes in product(("ignn", "mignn", "eignn", "mgnni", "pgcn_deq"), (100_000, 1_000_000)):
        yield {f"extra/million/{family}/{nodes}": partial(graph_step, family, nodes)}
    solvers = ("auto", "picard", "anderson", "broyden")
    yield {f"extra/budget/{solver}": partial(budget_memory, solver) for solver in solvers}
    settings = product((0.01, 0.1), (1, 16), (1e-3, 1e-4))
    yield {f"extra/delta/{'/'.join(map(str, s))}": partial(delta_inference, *s) for s in settings}
    yield {f"extra/checkpoints/{family}": partial(checkpoint_agreement, family) for family in CHECKPOINTS}
