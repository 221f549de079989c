"""A monotone training step with the same weights, against the fastest setting of `silva-networks`."""

import copy

import torch
from harness import fastest, load_peer, peer_config, print_summary, print_table, race, relative_error
from torch.nn import functional as F

import silva_networks as silva

SETTINGS = [
    (splitting, step_size, solver, backward)
    for splitting, step_sizes in {
        "forward_backward": (1.0, 0.5, 0.25, 0.1),
        "peaceman_rachford": (1.0, 0.5),
    }.items()
    for step_size in step_sizes
    for solver, backward in (
        ("picard", "unrolled"),
        ("picard", "picard"),
        ("anderson", "anderson"),
        ("picard", "gmres"),
    )
]


def measure(width):
    torch.manual_seed(0)
    peer = load_peer("silva_networks").SILVAMonotoneOperatorEquilibrium
    weights = peer(784, width, 10).state_dict()
    x, labels = torch.randn(128, 784), torch.randint(10, (128,))

    def stepper(model, x=x):
        model.load_state_dict(weights)

        def step():
            output = model(x)
            return output, torch.autograd.grad(
                F.cross_entropy(output, labels), [model.get_parameter(k) for k in weights]
            )

        return step

    model = silva.SILVAMonotoneOperatorEquilibrium(784, width, 10)
    ours, truth = stepper(model), stepper(copy.deepcopy(model).double(), x.double())()[1]
    settings = {
        f"{splitting} {step_size}, {solver} + {backward}": stepper(
            peer(
                784,
                width,
                10,
                splitting=splitting,
                step_size=step_size,
                config=peer_config(solver, backward, budget=150),
            )
        )
        for splitting, step_size, solver, backward in SETTINGS
    }
    best = fastest(settings, lambda result: relative_error(result[1], truth) < 1e-3)
    times = race(ours, settings[best], budget=3)
    with silva.SolveRecorder() as recorder:
        results = ours(), settings[best]()
    return times[1] / times[0], [
        width,
        best,
        *(f"{1e3 * seconds:.1f}" for seconds in times),
        f"{times[1] / times[0]:.1f}×",
        f"{recorder.forward.iterations} + {recorder.backward.iterations}",
        " / ".join(f"{relative_error(result[1], truth):.0e}" for result in results),
        f"{float((results[0][0] - results[1][0]).detach().abs().max()):.0e}",
    ]


def main():
    ratios, rows = zip(*map(measure, (128, 256, 512)), strict=True)
    header = [
        "width",
        "its setting",
        "ours, ms",
        "its ms",
        "ratio",
        "our steps",
        "gradient error, ours / its",
        "outputs differ by",
    ]
    print_table("Monotone training step, batch 128", header, rows)
    print_summary(ratios)


if __name__ == "__main__":
    main()
