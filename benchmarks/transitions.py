"""The comparison for models whose time is mostly in the transition."""

import copy

import torch
from harness import fastest, peer_config, print_summary, print_table, race, relative_error
from profiles import kernel_share, print_profiles

import silva_networks as silva

SETTINGS = (("picard", "unrolled"), ("picard", "picard"), ("anderson", "anderson"), ("anderson", "gmres"))
_BUDGET = 60
_HEADER = ["size", "its setting", "ours, ms", "its ms", "ratio", "our steps", "gradient error, ours / its"]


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


def duel(label, ours, settings, truth, allowed_error):
    """For steps that return (output, gradients): the ratio, its table row, and our step."""
    best = fastest(settings, lambda result: relative_error(result[1], truth) < allowed_error)
    times = race(ours, settings[best], budget=3)
    with silva.SolveRecorder() as recorder:
        results = ours(), settings[best]()
    row = [
        label,
        best,
        *(f"{1e3 * seconds:.0f}" for seconds in times),
        f"{times[1] / times[0]:.2f}×",
        f"{recorder.forward.iterations} + {recorder.backward.iterations}",
        " / ".join(f"{relative_error(result[1], truth):.0e}" for result in results),
        f"{float((results[0][0] - results[1][0]).detach().abs().max()):.0e}",
    ]
    return times[1] / times[0], row, ours


def print_duels(model, duels):
    ratios, rows, steps = zip(*duels, strict=True)
    print_table(f"{model} training step", [*_HEADER, "outputs differ by"], rows)
    print_summary(ratios)
    print_profiles(f"{model} profile", {row[0]: step for row, step in zip(rows, steps, strict=True)})


def print_comparisons(title, comparisons):
    ratios, rows = zip(*comparisons, strict=True)
    print_table(title, [*_HEADER, "in our transition", "in our solver"], rows)
    print_summary(ratios)
