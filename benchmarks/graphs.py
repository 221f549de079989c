"""Training steps of the nonlinear graph families, against the fastest setting of `silva-networks`.

Both sides get the same weights and the same plain tensors, so our time includes converting the graph.
"""

import copy
import sys
from functools import partial

import torch
from harness import (
    clock,
    fastest,
    load_peer,
    peer_config,
    print_summary,
    print_table,
    race,
    relative_error,
)
from torch.nn import functional as F

import silva_networks as silva

MODELS = {
    "IGNN": "SILVAImplicitGraphNetwork",
    "monotone": "SILVAMonotoneGraphEquilibrium",
    "physics": "SILVAPhysicsGuidedGraphDEQ",
}
WIDTH, CLASSES = 32, 7
SOLVERS = [("picard", "unrolled"), ("picard", "picard"), ("anderson", "anderson"), ("picard", "gmres")]
LARGE = 100_000


def random_graph(nodes):
    """Ten edges a node: a loop and, on average, nine more that go both ways."""
    edges = torch.randint(nodes, (2, 9 * nodes // 2))
    return torch.cat((edges, edges.flip(0), torch.arange(nodes).expand(2, nodes)), 1)


def stepper(model, weights, labels, *inputs, **keywords):
    model.load_state_dict(weights)
    parameters = [model.get_parameter(key) for key in weights]

    def step():
        output = model(*inputs, **keywords)
        return output.detach(), torch.autograd.grad(F.cross_entropy(output, labels), parameters)

    return step


def measure(name, nodes, known_best):
    torch.manual_seed(0)
    peer = partial(getattr(load_peer("silva_networks"), MODELS[name]), WIDTH, WIDTH, CLASSES)
    donor, model = peer(), getattr(silva, MODELS[name])(WIDTH, WIDTH, CLASSES)
    if name == "IGNN":
        donor.project_recurrent_norm(0.98)
    x, edges = torch.randn(nodes, WIDTH), random_graph(nodes)
    fields = {"edge_velocity": torch.randn(edges.shape[1])} if name == "physics" else {}
    weights, labels = donor.state_dict(), torch.randint(CLASSES, (nodes,))

    def step_of(model, x=x, edges=edges):
        return stepper(model, weights, labels, x, edges, **fields)

    truth = step_of(copy.deepcopy(model).double(), x.double())()[1]
    variants = {f"step {s}, ": {"step_size": s} for s in (0.8, 1.0)} if name == "monotone" else {"": {}}
    settings = {
        f"{label}{solver} + {backward}": step_of(peer(config=peer_config(solver, backward, 0), **options))
        for label, options in variants.items()
        for solver, backward in SOLVERS
    }
    ours, prepared = step_of(model), step_of(model, edges=silva.SILVAGraph(edges, nodes))
    if nodes < LARGE:
        best = fastest(settings, lambda result: relative_error(result[1], truth) < 1e-3)
        theirs, times = settings[best](), race(ours, prepared, settings[best])
    else:  # One of its steps takes seconds here, so it takes one, with its best setting at the size before.
        best, start = known_best, clock()
        theirs = settings[best]()
        elapsed = clock() - start
        times = [*race(ours, prepared), elapsed]
    with silva.SolveRecorder() as recorder:
        mine = ours()
    ratio = times[2] / times[0]
    row = [
        name,
        f"{nodes:,}",
        best,
        *(f"{1e3 * seconds:.1f}" for seconds in times),
        f"{ratio:.1f}×",
        f"{recorder.forward.iterations} + {recorder.backward.iterations}",
        " / ".join(f"{relative_error(result[1], truth):.0e}" for result in (mine, theirs)),
        f"{float((mine[0] - theirs[0]).abs().max()):.0e}",
    ]
    return best, ratio, row


@torch.no_grad()
def checkpoint_difference(task, pooling):
    """A physics checkpoint with doubled weights, on a directed batch with weights and velocities."""
    torch.manual_seed(0)
    options = {"task": task, "pooling": pooling}
    peer = load_peer("silva_networks").SILVAPhysicsGuidedGraphDEQ(3, 16, 2, **options)
    for parameter in peer.parameters():
        parameter *= 2
    ours = silva.SILVAPhysicsGuidedGraphDEQ(3, 16, 2, **options)
    ours.load_state_dict(peer.state_dict())
    x, edges = torch.randn(40, 3), torch.randint(20, (2, 80)) + 20 * (torch.arange(80) % 2)
    fields = {
        "edge_weight": torch.rand(80),
        "edge_velocity": torch.randn(80),
        "batch": torch.arange(40) // 20,
    }
    return float((ours(x, edges, **fields) - peer(x, edges, **fields)).abs().max())


def main(sizes=(1000, 10_000, LARGE)):
    ratios, rows = [], []
    for name in MODELS:
        best = None
        for nodes in sizes:
            best, ratio, row = measure(name, nodes, best)
            ratios.append(ratio)
            rows.append(row)
    header = ["model", "nodes", "its setting", "ours, ms", "ours with a SILVAGraph", "its ms", "ratio"]
    header += ["our steps", "gradient error, ours / its", "outputs differ by"]
    print_table(f"Nonlinear graph training step, width {WIDTH}, ten edges a node", header, rows)
    print_summary(ratios)
    readouts = [("node", "mean"), ("graph", "mean"), ("graph", "sum"), ("graph", "max")]
    rows = [[*readout, f"{checkpoint_difference(*readout):.0e}"] for readout in readouts]
    print_table(
        "A physics graph checkpoint of `silva-networks`", ["task", "pooling", "outputs differ by"], rows
    )


if __name__ == "__main__":
    main(*([tuple(map(int, sys.argv[1:]))] if sys.argv[1:] else []))
