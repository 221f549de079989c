"""EIGNN and MGNNI training steps with the same weights, against the fastest setting of `silva-networks`.

Both sides get plain tensors at every call, so our time includes converting the graph. The peer gets
whichever layout suits it best, and we get the same one.
"""

import copy
import sys
import warnings

import torch
from graphs import CLASSES, LARGE, SOLVERS, WIDTH, random_graph
from harness import clock, fastest, load_peer, peer_config, print_summary, print_table, race, relative_error
from torch.nn import functional as F

import silva_networks as silva

MODELS = {"EIGNN": "SILVAEfficientInfiniteGraphEquilibrium", "MGNNI": "SILVAMultiscaleGraphImplicitNetwork"}
CHECKPOINTS = [
    ("EIGNN", {"solve_mode": "closed_form", "learnable_gamma": True}),
    ("EIGNN", {"solve_mode": "iterative", "gamma": 0.9}),
    ("MGNNI", {"scales": (1, 2, 3), "attention_dim": 5}),
    ("MGNNI", {"fusion": "mean"}),
    ("MGNNI", {"graph_source": torch.nn.Bilinear(3, 40, 16)}),
]


def random_operator(nodes):
    edges = random_graph(nodes)
    root = edges[0].bincount().float().rsqrt()
    return torch.sparse_coo_tensor(edges, root[edges[0]] * root[edges[1]], (nodes, nodes)).coalesce()


def measure(name, nodes, known_best):
    torch.manual_seed(0)
    peer, model = getattr(load_peer("silva_networks"), MODELS[name]), getattr(silva, MODELS[name])
    sizes, model = (WIDTH, WIDTH, CLASSES), model(WIDTH, WIDTH, CLASSES)
    weights, names = peer(*sizes).state_dict(), [key for key, _ in model.named_parameters()]
    x, labels, coo = torch.randn(nodes, WIDTH), torch.randint(CLASSES, (nodes,)), random_operator(nodes)
    layouts = {"COO": coo, "CSR": coo.to_sparse_csr()} | ({"dense": coo.to_dense()} if nodes <= 1000 else {})

    def stepper(model, graph, x=x):
        model.load_state_dict(weights)
        parameters = list(map(model.get_parameter, names))

        def step():
            output = model(x, graph)
            return output.detach(), torch.autograd.grad(F.cross_entropy(output, labels), parameters)

        return step

    truth = stepper(copy.deepcopy(model).double(), coo.double(), x.double())()[1]
    iterative = {"solve_mode": "iterative"} if name == "EIGNN" else {}
    settings = {
        (layout, f"{solver} + {backward}"): stepper(
            peer(*sizes, config=peer_config(solver, backward, 0), **iterative), graph
        )
        for layout, graph in layouts.items()
        for solver, backward in SOLVERS
    }
    if iterative and "dense" in layouts:
        settings["dense", "closed form"] = stepper(peer(*sizes, solve_mode="closed_form"), layouts["dense"])
    # One of its steps takes seconds on the large graph, so it takes one, with its best setting so far.
    large = nodes >= LARGE
    best = known_best if large else fastest(settings, lambda result: relative_error(result[1], truth) < 1e-3)
    ours, prepared = stepper(model, layouts[best[0]]), stepper(model, silva.SILVAGraph(coo))
    mine, start, theirs, end = ours(), clock(), settings[best](), clock()
    times = [*race(ours, prepared), end - start] if large else race(ours, prepared, settings[best])
    row = [name, f"{nodes:,}", ", ".join(best), *(f"{1e3 * seconds:.1f}" for seconds in times)]
    row += [
        f"{times[2] / times[0]:.1f}×",
        " / ".join(f"{relative_error(r[1], truth):.0e}" for r in (mine, theirs)),
    ]
    return best, times[2] / times[0], [*row, f"{float((mine[0] - theirs[0]).abs().max()):.0e}"]


@torch.no_grad()
def checkpoint_difference(name, options):
    """On a weighted graph, which is directed unless the closed form is asked for."""
    torch.manual_seed(0)
    config = peer_config("picard", "unrolled", 0)
    peer = getattr(load_peer("silva_networks"), MODELS[name])(3, 16, 2, config=config, **options)
    ours = getattr(silva, MODELS[name])(3, 16, 2, **options)
    ours.load_state_dict(peer.state_dict())
    x, graph = torch.randn(40, 3), F.normalize(torch.rand(40, 40) ** 8, p=1)
    if options.get("solve_mode") == "closed_form":
        graph = (graph + graph.T) / 2
    return float((ours(x, graph) - peer(x, graph)).abs().max())


def main(sizes=(1000, 10_000, LARGE)):
    warnings.filterwarnings("ignore", "Sparse")
    ratios, rows = [], []
    for name in MODELS:
        best = None
        for nodes in sizes:
            best, ratio, row = measure(name, nodes, best)
            ratios.append(ratio)
            rows.append(row)
    header = ["model", "nodes", "its setting", "ours, ms", "ours with a SILVAGraph", "its ms", "ratio"]
    header += ["gradient error, ours / its", "outputs differ by"]
    print_table(f"Linear graph training step, width {WIDTH}, ten edges a node", header, rows)
    print_summary(ratios)
    rows = [[name, options, f"{checkpoint_difference(name, options):.0e}"] for name, options in CHECKPOINTS]
    print_table(
        "Linear graph checkpoints of `silva-networks`", ["model", "options", "outputs differ by"], rows
    )


if __name__ == "__main__":
    main(*([tuple(map(int, sys.argv[1:]))] if sys.argv[1:] else []))
