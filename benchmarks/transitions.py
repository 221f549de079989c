"""The comparison for models whose time is mostly in the transition."""

import copy

import torch
from harness import fastest, peer_config, print_summary, print_table, race, relative_error
from profiles import kernel_share

import silva_networks as silva

SETTINGS = (("picard", "unrolled"), ("picard", "picard"), ("anderson", "anderson"), ("anderson", "gmres"))
_BUDGET = 60


def stepper(model, x, loss):
    parameters = [parameter for _, parameter in sorted(model.named_parameters())]
    return lambda: torch.autograd.grad(loss(model(x)), parameters)


def compare(label, model, build_peer, x, loss):
    """`build_peer(config)` gives the same function as `model`, with parameter names that sort alike."""
    ours = stepper(model, x, loss)
    truth = stepper(copy.deepcopy(model).double(), x.double() if x.is_floating_point() else x, loss)()
    with silva.SolveRecorder() as recorder:
        our_error = relative_error(ours(), truth)
    settings = {
        " + ".join(setting): stepper(build_peer(peer_config(*setting, budget=_BUDGET)), x, loss)
        for setting in SETTINGS
    }
    # Rounding moves a few ReLUs across their kink, for both alike.
    best = fastest(settings, lambda gradients: relative_error(gradients, truth) < max(1e-3, 3 * our_error))
    times, profile = race(ours, settings[best]), kernel_share(ours, repeats=1)
    return times[1] / times[0], [
        label,
        best,
        *(f"{1e3 * seconds:.0f}" for seconds in times),
        f"{times[1] / times[0]:.2f}×",
        f"{recorder.forward.iterations} + {recorder.backward.iterations}",
        f"{our_error:.0e} / {relative_error(settings[best](), truth):.0e}",
        f"{profile.transition:.1%}",
        f"{profile.solver:.1%}",
    ]


def print_comparisons(title, comparisons):
    ratios, rows = zip(*comparisons, strict=True)
    header = ["size", "its setting", "ours, ms", "its ms", "ratio", "our steps", "gradient error, ours / its"]
    print_table(title, [*header, "in our transition", "in our solver"], rows)
    print_summary(ratios)
