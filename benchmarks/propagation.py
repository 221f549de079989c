"""EIGNN and MGNNI training steps with the same weights, against the fastest setting of `silva-networks`.

Both sides get the same plain tensors at every call, so our time includes converting the graph.
"""

import copy
import warnings

import torch
from harness import fastest, load_peer, peer_config, print_summary, print_table, race, relative_error
from torch.nn import functional as F

import silva_networks as silva

MODELS = {"EIGNN": "SILVAEfficientInfiniteGraphEquilibrium", "MGNNI": "SILVAMultiscaleGraphImplicitNetwork"}
WIDTH, CLASSES = 32, 7
SOLVERS = [("picard", "unrolled"), ("picard", "picard"), ("anderson", "anderson"), ("picard", "gmres")]


def random_operator(nodes):
    """Ten edges a node, both ways, with self-loops, normalised symmetrically."""
    edges = torch.randint(nodes, (2, 5 * nodes))
    edges = torch.cat((edges, edges.flip(0), torch.arange(nodes).expand(2, nodes)), 1)
    root = edges[0].bincount().float().rsqrt()
    return torch.sparse_coo_tensor(edges, root[edges[0]] * root[edges[1]], (nodes, nodes)).coalesce()


def measure(name, nodes, shortlist):
    """Only the settings in `shortlist` are tried, if it has any: the peer is slow on a large graph."""
    torch.manual_seed(0)
    peer = getattr(load_peer("silva_networks"), MODELS[name])
    weights = peer(WIDTH, WIDTH, CLASSES).state_dict()
    x, labels, coo = torch.randn(nodes, WIDTH), torch.randint(CLASSES, (nodes,)), random_operator(nodes)
    graphs = {"COO": coo, "CSR": coo.to_sparse_csr()} | ({"dense": coo.to_dense()} if nodes <= 1000 else {})

    def stepper(model, graph, x=x, **options):
        model.load_state_dict(weights)
        parameters = [model.get_parameter(key) for key in weights if key != "gamma"]

        def step():
            output = model(x, graph, **options)
            return output.detach(), torch.autograd.grad(F.cross_entropy(output, labels), parameters)

        return step

    model = getattr(silva, MODELS[name])(WIDTH, WIDTH, CLASSES)
    truth = stepper(copy.deepcopy(model).double(), coo.double(), x.double())()[1]
    iterative = {"solve_mode": "iterative"} if name == "EIGNN" else {}
    settings = {
        f"{layout}, {solver} + {backward}": stepper(
            peer(WIDTH, WIDTH, CLASSES, config=peer_config(solver, backward, 0), **iterative), graph
        )
        for layout, graph in graphs.items()
        for solver, backward in SOLVERS
    }
    if iterative and "dense" in graphs:
        spectrum = peer.precompute_spectrum(graphs["dense"])
        closed = peer(WIDTH, WIDTH, CLASSES, solve_mode="closed_form")
        settings["dense, closed form, spectrum given"] = stepper(closed, graphs["dense"], spectrum=spectrum)
    settings = {key: step for key, step in settings.items() if key in shortlist or not shortlist}
    best = fastest(settings, lambda result: relative_error(result[1], truth) < 1e-3)
    ours = stepper(model, graphs["CSR"])
    prepared = stepper(model, silva.SILVAGraph(coo))
    mine, theirs = ours(), settings[best]()
    times = race(ours, prepared, settings[best])
    return (
        best,
        times[2] / times[0],
        [
            name,
            f"{nodes:,}",
            best,
            *(f"{1e3 * seconds:.1f}" for seconds in times),
            f"{times[2] / times[0]:.1f}×",
            " / ".join(f"{relative_error(result[1], truth):.0e}" for result in (mine, theirs)),
            f"{float((mine[0] - theirs[0]).abs().max()):.0e}",
        ],
    )


def main():
    warnings.filterwarnings("ignore", "Sparse")
    ratios, rows = [], []
    for name in MODELS:
        best = None
        for nodes in (1000, 10_000, 100_000):
            best, ratio, row = measure(name, nodes, [best] if nodes > 10_000 else [])
            ratios.append(ratio)
            rows.append(row)
    header = ["model", "nodes", "its setting", "ours, ms", "ours with a SILVAGraph", "its ms", "ratio"]
    header += ["gradient error, ours / its", "outputs differ by"]
    print_table(f"Linear graph training step, width {WIDTH}, ten edges a node", header, rows)
    print_summary(ratios)


if __name__ == "__main__":
    main()
