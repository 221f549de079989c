"""A monotone training step with the same weights, against `silva-networks`.

That library leaves the step size to the user, so it is timed twice: at its fastest setting with
its default step of 1, and at its fastest after a search over steps as well.
"""

import copy
from itertools import product

import torch
from harness import fastest, load_peer, peer_config, print_table, race, relative_error
from torch.nn import functional as F

import silva_networks as silva

SPLITTINGS = ("forward_backward", "peaceman_rachford")
SOLVERS = (("picard", "unrolled"), ("picard", "picard"), ("anderson", "anderson"), ("picard", "gmres"))


def measure(width):
    torch.manual_seed(0)
    peer = load_peer("silva_networks").SILVAMonotoneOperatorEquilibrium
    weights = peer(784, width, 10).state_dict()
    x, labels = torch.randn(128, 784), torch.randint(10, (128,))

    def stepper(model, x=x):
        model.load_state_dict(weights)
        parameters = [model.get_parameter(name) for name in weights]

        def step():
            output = model(x)
            return output, torch.autograd.grad(F.cross_entropy(output, labels), parameters)

        return step

    def best_of(step_sizes):
        settings = {}
        for splitting, step_size, solvers in product(SPLITTINGS, step_sizes, SOLVERS):
            config = peer_config(*solvers, budget=100)
            model = peer(784, width, 10, splitting=splitting, step_size=step_size, config=config)
            settings[f"{splitting} {step_size}, {' + '.join(solvers)}"] = stepper(model)
        name = fastest(settings, lambda result: relative_error(result[1], truth) < 1e-3)
        return name, settings.get(name)

    model = silva.SILVAMonotoneOperatorEquilibrium(784, width, 10)
    truth = stepper(copy.deepcopy(model).double(), x.double())()[1]
    entrants = [("ours", stepper(model)), best_of([1.0]), best_of([0.5, 0.25])]
    if entrants[1][0] is None:
        yield [width, "no setting with step 1.0 is accurate", *[""] * 4]
        del entrants[1]
    times = race(*(step for _, step in entrants), budget=4)
    with silva.SolveRecorder() as recorder:
        output = entrants[0][1]()[0].detach()
    steps = f"ours, {recorder.forward.iterations} + {recorder.backward.iterations} steps"
    for (name, step), seconds in zip(entrants, times, strict=True):
        other, gradient = step()
        error, gap = relative_error(gradient, truth), float((other.detach() - output).abs().max())
        cells = (f"{1e3 * seconds:.1f}", f"{seconds / times[0]:.1f}×", f"{error:.0e}", f"{gap:.0e}")
        yield [width, steps if name == "ours" else name, *cells]


def main():
    header = ["width", "setting", "ms", "over ours", "gradient error", "output differs from ours by"]
    rows = [row for width in (128, 256, 512) for row in measure(width)]
    print_table("Monotone training step, batch 128, against silva-networks", header, rows)


if __name__ == "__main__":
    main()
