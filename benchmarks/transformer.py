"""A generative transformer's training step with the same weights, against `silva-networks`."""

import copy

import torch
from harness import fastest, load_peer, peer_config, print_summary, print_table, race, relative_error
from profiles import print_profiles

import silva_networks as silva

SIZES = [(32, 64, 8), (32, 16, 16), (128, 4, 16)]  # Width, batch, image side.
SETTINGS = [("picard", "unrolled"), ("picard", "picard"), ("anderson", "anderson"), ("picard", "gmres")]


def measure(width, batch, side):
    torch.manual_seed(0)
    peer = load_peer("silva_networks").SILVAGenerativeEquilibriumTransformer
    options = {"hidden_dim": width, "classes": 10}
    weights = peer(**options).state_dict()
    (noise, images), labels = torch.randn(2, batch, 3, side, side), torch.randint(10, (batch,))

    def stepper(model, noise=noise):
        model.load_state_dict(weights)

        def step():
            output = model(noise, labels=labels)
            loss = (output - images).square().mean()
            return output, torch.autograd.grad(loss, [model.get_parameter(key) for key in weights])

        return step

    model = silva.SILVAGenerativeEquilibriumTransformer(**options)
    ours, truth = stepper(model), stepper(copy.deepcopy(model).double(), noise.double())()[1]
    settings = {
        f"{solver} + {backward}": stepper(peer(**options, config=peer_config(solver, backward, budget=50)))
        for solver, backward in SETTINGS
    }
    best = fastest(settings, lambda result: relative_error(result[1], truth) < 1e-3)
    times = race(ours, settings[best])
    with silva.SolveRecorder() as recorder:
        results = ours(), settings[best]()
    row = [
        f"width {width}, {batch} images of {side}²",
        best,
        *(f"{1e3 * seconds:.0f}" for seconds in times),
        f"{times[1] / times[0]:.2f}×",
        f"{recorder.forward.iterations} + {recorder.backward.iterations}",
        " / ".join(f"{relative_error(result[1], truth):.0e}" for result in results),
        f"{float((results[0][0] - results[1][0]).detach().abs().max()):.0e}",
    ]
    return times[1] / times[0], row, ours


def main():
    ratios, rows, steps = zip(*(measure(*size) for size in SIZES), strict=True)
    header = ["size", "its setting", "ours, ms", "its ms", "ratio", "our steps"]
    header += ["gradient error, ours / its", "outputs differ by"]
    print_table("Generative transformer training step", header, rows)
    print_summary(ratios)
    print_profiles(
        "Generative transformer profile", {row[0]: step for row, step in zip(rows, steps, strict=True)}
    )


if __name__ == "__main__":
    main()
