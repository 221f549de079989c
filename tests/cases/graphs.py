import torch
from contract import Case

NODES = 14
SIZES = {"in_dim": 3, "state_dim": 4, "out_dim": 2}
BATCH = torch.arange(NODES) // 7


def directed():
    """Two graphs, with a hub, a cycle, a duplicate, a loop and an isolated node."""
    edges = [[0, 0, 0, 0, 1, 2, 3, 4, 7, 8, 9, 10, 11, 12], [1, 1, 2, 3, 2, 0, 3, 5, 8, 9, 7, 9, 12, 13]]
    return [torch.randn(NODES, 3), torch.tensor(edges)]


def undirected():
    x, edges = directed()
    return [x, torch.cat((edges, edges.flip(0)), 1)]


def weights():
    return 0.5 + torch.rand(14)


def case(family, label, inputs=directed, keywords=dict, certified=True, parts=(), **options):
    sizes = {"in_dim": 3, "hidden_dim": 4} if family == "silva_layer" else SIZES
    attributes = {"transition": "transition_module"} if family == "pgcn_deq" else {}
    return Case(
        family, lambda: {**sizes, **options}, inputs, label, keywords, certified, parts, attributes, None
    )


CASES = [
    case(
        "ignn",
        "default",
        keywords=lambda: {"edge_weight": weights()},
        parts=("input_projection", "state_projection", "readout"),
    ),
    case(
        "ignn",
        "unnormalised_batch",
        keywords=lambda: {"edge_weight": 3 * weights(), "batch": BATCH},
        normalization="none",
        task="graph",
        pooling="max",
        activation=torch.tanh,
    ),
    case("mignn", "default", undirected, parts=("transition", "readout")),
    case(
        "mignn",
        "low_rank",
        undirected,
        splitting="peaceman_rachford",
        state_dim=8,
        operator_rank=1,
        margin=0.8,
    ),
    case(
        "pgcn_deq",
        "default",
        keywords=lambda: {"edge_weight": weights(), "edge_velocity": torch.randn(14)},
        certified=False,
        parts=("transition", "readout"),
    ),
]
