"""A Fourier training step with the same weights, against the fastest setting of `silva-networks`."""

import copy

import torch
from harness import fastest, load_peer, peer_config, print_summary, print_table, race, relative_error
from torch.nn import functional as F

import silva_networks as silva

SETTINGS = (("picard", "unrolled"), ("picard", "picard"), ("anderson", "anderson"))
# Batch, channels, grid, modes, depth.
SIZES = ((32, 32, 16, 6, 1), (16, 32, 32, 8, 1), (8, 32, 64, 12, 1), (2, 32, 85, 12, 3))
# A state so small that fixed costs rule, and spectral weights that have grown as training makes them.
HARDER = ((8, 8, 16, 4, 1), (16, 32, 32, 8, 1, 200))
EQUATIONS = (
    ("elliptic", silva.make_periodic_elliptic_dataset, "forcing"),
    ("Darcy", silva.make_darcy_dataset, "coefficient"),
    ("Navier-Stokes", silva.make_navier_stokes_dataset, "forcing"),
)


def in_our_layout(theirs):
    """Their weights, or the gradients of those, under our names. We halve the spectrum along the
    height and they along the width, so the same model sees transposed fields."""
    ours = {}
    for name, value in theirs.items():
        if name.endswith("_top"):
            both = torch.cat((theirs[name.replace("_top", "_bottom")], value), 2)
            ours[name.removesuffix("_top")] = both.permute(3, 2, 0, 1, 4)
        elif not name.endswith("_bottom"):
            ours[name] = value.flatten(1) if name.endswith("weight") else value
    return ours


def measure(batch, channels, grid, modes, depth, spectral=1):
    torch.manual_seed(0)
    peer = load_peer("silva_networks").SILVAFNODEQ
    options = {"modes_height": modes, "modes_width": modes, "block_depth": depth}
    weights = peer(1, channels, 1, **options).state_dict()
    weights = {name: value * (spectral if "spectral" in name else 1) for name, value in weights.items()}
    data = silva.make_periodic_elliptic_dataset(samples=batch, height=grid, width=grid)

    def stepper(model, weights, dtype=torch.float32):
        model.load_state_dict(weights)
        names, parameters = zip(*model.named_parameters(), strict=True)
        turn = isinstance(model, peer)
        forcing, target = ((f.mT if turn else f).to(dtype).contiguous() for f in (data.forcing, data.target))

        def step():
            output = model(forcing)
            gradients = torch.autograd.grad(F.mse_loss(output, target), parameters)
            return output.detach(), dict(zip(names, gradients, strict=True))

        return step

    def error(gradients):
        return relative_error([gradients[name] for name in truth], truth.values())

    model = silva.SILVAFNODEQ(1, channels, 1, **options)
    ours = stepper(model, in_our_layout(weights))
    truth = stepper(copy.deepcopy(model).double(), in_our_layout(weights), torch.float64)()[1]
    settings = {
        " + ".join(setting): stepper(peer(1, channels, 1, **options, config=peer_config(*setting)), weights)
        for setting in SETTINGS
    }
    best = fastest(settings, lambda result: error(in_our_layout(result[1])) < 1e-3)
    times = race(ours, settings[best], budget=2)
    with silva.SolveRecorder() as recorder:
        (output, gradients), (its_output, its_gradients) = ours(), settings[best]()
    return times[1] / times[0], [
        f"{batch} × {channels} × {grid}², {modes} modes, depth {depth}"
        + f", K × {spectral}" * (spectral != 1),
        best,
        *(f"{1e3 * seconds:.1f}" for seconds in times),
        f"{times[1] / times[0]:.1f}×",
        f"{recorder.forward.iterations} + {recorder.backward.iterations}",
        f"{error(gradients):.0e} / {error(in_our_layout(its_gradients)):.0e}",
        f"{float((output - its_output.mT).abs().max()):.0e}",
    ]


def residuals(name, build, inputs):
    """Train briefly on one equation, and measure both residuals on fields not trained on."""
    torch.manual_seed(0)
    train, test = build(samples=64), build(samples=16, seed=1)
    x, held_out = getattr(train, inputs), getattr(test, inputs)
    options = {"modes": (6, 6), "coordinates": name == "Darcy", "padding": 2 * (name == "Darcy")}
    model = silva.SILVAFNODEQ(x.shape[1], 8, 1, state_scale=0.1, injection="inside", **options)

    def predict(fields):
        result = model((fields - x.mean()) / x.std(), return_result=True)
        return result.output * train.target.std(), result.solver_result.residual

    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(100):
        rows = torch.randint(len(x), (8,))
        optimizer.zero_grad()
        F.mse_loss(predict(x[rows])[0], train.target[rows]).div(train.target.var()).backward()
        optimizer.step()
    with torch.no_grad():
        prediction, solver = predict(held_out)
    load = test.equation_residual(torch.zeros_like(prediction)).norm()
    equation = (float(test.equation_residual(u).norm() / load) for u in (prediction, test.target))
    return [
        name,
        *(f"{value:.2g}" for value in (relative_error([prediction], [test.target]), solver, *equation)),
    ]


def main():
    ratios, rows = zip(*(measure(*size) for size in SIZES), strict=True)
    header = ["state", "its setting", "ours, ms", "its ms", "ratio", "our steps"]
    header += ["gradient error, ours / its", "outputs differ by"]
    print_table("Fourier training step, as constructed", header, rows)
    print_summary(ratios)
    print_table("Less favourable Fourier steps", header, [measure(*size)[1] for size in HARDER])
    header = ["equation", "relative L2", "solver's residual", "PDE residual", "the target's PDE residual"]
    print_table("Both residuals after 100 steps, 16²", header, [residuals(*row) for row in EQUATIONS])


if __name__ == "__main__":
    main()
