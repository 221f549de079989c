"""At a fixed budget, each of TorchDEQ's calling patterns against its counterpart here."""

from functools import partial

import torch
from measure import relative_error
from peers import load_peer

from silva_networks import SolverConfig, solve_equilibrium


def budget(steps, backward_mode="phantom", **options):
    return SolverConfig("picard", steps, 0, backward_mode=backward_mode, on_failure="ignore", **options)


_INDEXING = {"core": "indexing", "f_max_iter": 12}
# TorchDEQ's options, and our configs: each call starts from the output of the one before it.
PATTERNS = {
    "one-step": ({"f_max_iter": 12}, [budget(12)]),
    "phantom": ({"f_max_iter": 12, "grad": 5, "tau": 0.6}, [budget(12, phantom_steps=5, phantom_tau=0.6)]),
    "spaced": (_INDEXING | {"n_states": 3}, [budget(12, n_states=3)]),
    "steps-for-each": (
        _INDEXING | {"n_states": 3, "grad": [1, 2, 3]},
        [budget(12, n_states=3, phantom_steps=(1, 2, 3))],
    ),
    "indexed": (_INDEXING | {"indexing": [2, 5]}, [budget(12, indexing=(2, 5))]),
    "sliced": ({"f_max_iter": 12, "n_states": 3}, [budget(4)] * 3),
    "reuse": ({"f_max_iter": 0, "grad": 3}, [budget(0, phantom_steps=3)]),
    "supervised-steps": ({"f_max_iter": 0, "grad": 6, "sup_gap": 2}, [budget(6, "unrolled", n_states=3)]),
    "implicit": ({"f_max_iter": 200, "b_max_iter": 200, "ift": True}, [SolverConfig()]),
}


def agreement(options, configs):
    torch.manual_seed(0)
    weight = (0.95 * torch.linalg.qr(torch.randn(24, 24)).Q).requires_grad_()
    x, start = 0.3 * torch.randn(2, 8, 24)

    def f(z):
        return torch.tanh(z @ weight + x)

    def with_gradients(states):
        return [*states, *(torch.autograd.grad(z.sin().sum(), weight, retain_graph=True)[0] for z in states)]

    ours = []
    for config in configs:
        result = solve_equilibrium(f, ours[-1].detach() if ours else start, config, batch_dims=1)
        ours += [*result.states, result.z]
    theirs = load_peer("torchdeq").get_deq(f_tol=0, b_tol=0, **options)(f, start)[0]
    pairs = zip(with_gradients(ours), with_gradients(theirs), strict=True)
    error = max(relative_error([found], [expected]) for found, expected in pairs)
    if error > 1e-5:
        raise AssertionError(f"The outputs or gradients differ by {error:.1e}.")
    return {"error": error}


def jobs():
    yield {f"agreement/{name}": partial(agreement, *pattern) for name, pattern in PATTERNS.items()}
