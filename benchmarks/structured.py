"""Positive-concave, non-Euclidean and delta models against `silva-networks`: checkpoints, a training
step with the same weights against its fastest setting, and what the delta cache saves."""

import copy
import statistics
from dataclasses import replace
from itertools import product

import torch
from harness import fastest, load_peer, peer_config, print_table, race, relative_error
from torch import nn
from torch.nn import functional as F

import silva_networks as silva

CLASSES = {
    "positive-concave": "SILVAPositiveConcaveEquilibrium",
    "non-Euclidean": "SILVANonEuclideanEquilibrium",
    "delta": "SILVADeltaEquilibrium",
}
SETTINGS = [("picard", "unrolled"), ("picard", "picard"), ("anderson", "anderson"), ("picard", "gmres")]
CHECKPOINTS = {
    "positive-concave": [
        {"variant": variant, "activation": activation, "operator": operator, "weight_parameterization": kind}
        for variant, activation in ((1, "tanh"), (1, "softsign"), (1, "relu6"), (2, "sigmoid"))
        for operator in ("linear", "conv2d")
        for kind in ("softplus", "projected", "source_weight_norm")
    ],
    "non-Euclidean": [{}, {"one_sided_bound": 0.8}, {"averaging": 0.2}, {"activation": torch.tanh}],
    "delta": [{}, {"activation": torch.relu}],
}


def classes(family):
    return getattr(silva, CLASSES[family]), getattr(load_peer("silva_networks"), CLASSES[family])


@torch.no_grad()
def checkpoint_difference(family, options):
    our_class, its_class = classes(family)
    tight = replace(peer_config("picard", "picard"), tol=1e-7)  # Ours has its defaults.
    ours, its = our_class(5, 8, 3, **options), its_class(5, 8, 3, config=tight, **options)
    for parameter in its.parameters():
        if options.get("weight_parameterization") == "projected":
            parameter.clamp_(min=0)  # It starts below zero, where no weight would count.
        parameter.add_(0.05 * torch.randn_like(parameter))
    ours.load_state_dict(its.state_dict())
    x = torch.randn(16, 5, 6, 7) if options.get("operator") == "conv2d" else torch.randn(16, 5)
    return max(float((ours.train(mode)(x) - its.train(mode)(x)).abs().max()) for mode in (True, False))


def training_step(family, width, updates):
    """With its initial weights, after some Adam updates."""
    torch.manual_seed(0)
    our_class, its_class = classes(family)
    model, x, labels = our_class(784, width, 10), torch.randn(128, 784), torch.randint(10, (128,))
    model.load_state_dict(its_class(784, width, 10).state_dict())
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(updates):
        optimizer.zero_grad()
        F.cross_entropy(model(torch.randn(128, 784)), labels).backward()
        optimizer.step()
    weights = copy.deepcopy(model.state_dict())

    def stepper(model, x=x):
        model.load_state_dict(weights)
        parameters = [model.get_parameter(name) for name in weights]
        return lambda: torch.autograd.grad(F.cross_entropy(model(x), labels), parameters)

    ours, truth = stepper(model), stepper(copy.deepcopy(model).double(), x.double())()
    settings = {
        f"{solver} + {backward}": stepper(its_class(784, width, 10, config=peer_config(solver, backward)))
        for solver, backward in SETTINGS
    }
    # So loose because one ReLU on the wrong side of its kink is worth several parts in a thousand.
    best = fastest(settings, lambda gradients: relative_error(gradients, truth) < 2e-2)
    times = race(ours, settings[best])
    with silva.SolveRecorder() as recorder:
        errors = [relative_error(step(), truth) for step in (ours, settings[best])]
    return times[1] / times[0], [
        family,
        width,
        updates,
        best,
        *(f"{1e3 * seconds:.1f}" for seconds in times),
        f"{times[1] / times[0]:.1f}×",
        f"{recorder.forward.iterations} + {recorder.backward.iterations}",
        " / ".join(f"{error:.0e}" for error in errors),
    ]


def uneven_layer(width, coupling, threshold):
    """An eighth of the coordinates have a strong self-weight. The other weights are dense, at `coupling`
    times their default size; through them the slow coordinates keep the fast ones moving."""
    recurrent = nn.Linear(width, width)
    model = silva.SILVADeltaEquilibrium(64, width, 10, recurrent=recurrent, delta_threshold=threshold)
    slow = torch.randperm(width)[: width // 8]
    recurrent.weight.mul_(coupling).diagonal()[slow] = torch.linspace(0.5, 0.9, len(slow))
    model.source.weight.mul_(0.2)
    return model.eval()


@torch.no_grad()
def delta_inference(coupling, batch, threshold, width=2048):
    """The uncached solve gets the loosest tolerance, and the solver, that is as accurate and fastest."""
    torch.manual_seed(0)
    model, x = uneven_layer(width, coupling, threshold), torch.randn(batch, 64)
    truth = copy.deepcopy(model).double()(x.double(), use_delta=False)
    result = model(x, return_result=True)
    error = relative_error([result.output], [truth])

    def uncached(solver):
        other = copy.copy(model)
        for exponent in range(8, 25):
            other.config = silva.SolverConfig(solver=solver, tol=10 ** (-exponent / 4))
            if relative_error([other(x, use_delta=False)], [truth]) <= error:
                break
        return lambda: other(x, use_delta=False)

    times = race(lambda: model(x), lambda: model(x, use_delta=False), *map(uncached, ("auto", "anderson")))
    return [
        coupling,
        batch,
        f"{threshold:g}",
        f"{result.mean_active_fraction:.2f}",
        f"{error:.0e}",
        f"{1e3 * times[0]:.1f}",
        f"{times[1] / times[0]:.1f}×",
        f"{min(times[2:]) / times[0]:.1f}×",
    ]


def main():
    torch.manual_seed(0)
    rows = [
        [family, len(cases), f"{max(checkpoint_difference(family, options) for options in cases):.0e}"]
        for family, cases in CHECKPOINTS.items()
    ]
    print_table("Checkpoints of silva-networks", ["family", "configurations", "outputs differ by"], rows)

    sizes = list(product((128, 256, 512), (0, 30)))
    steps = {family: [training_step(family, *size) for size in sizes] for family in CLASSES}
    header = ["family", "width", "updates", "its setting", "ours, ms", "its ms", "ratio", "our steps"]
    rows = [row for results in steps.values() for _, row in results]
    print_table("Structured training step, batch 128", [*header, "gradient error, ours / its"], rows)
    means = {family: statistics.geometric_mean(r for r, _ in results) for family, results in steps.items()}
    means["all"] = statistics.geometric_mean(means.values())
    print("\nGeometric means: " + ", ".join(f"{family} {mean:.2f}×" for family, mean in means.items()) + ".")

    header = ["coupling", "batch", "threshold", "active", "output error", "cached, ms"]
    header += ["against the default solve", "against an equally accurate one"]
    rows = [delta_inference(*setting) for setting in product((0.01, 0.1), (1, 16), (1e-3, 1e-4))]
    print_table("Delta inference against our uncached solve, width 2048", header, rows)


if __name__ == "__main__":
    main()
