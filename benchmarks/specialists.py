"""Parts of the library against the tools that do only that job."""

import copy
from functools import partial
from itertools import pairwise

import measure
import numpy as np
import torch
from cases import CASES
from contest import contest, errors_from
from counterparts import TIMESTEPS
from families import Bench
from measure import ALLOWED_ERROR, on_device, peak_megabytes
from peers import load_peer
from scipy import sparse
from scipy.integrate import solve_ivp
from workloads import NOISE_LEVELS

import silva_networks as silva
from silva_networks.families.fourier.layers import SpectralConvolution


def _duel(key, ours, settings, truth, allowed=ALLOWED_ERROR):
    error_of = errors_from(truth)
    return contest(
        key, ours, error_of(ours()), list(settings), settings.__getitem__, error_of, allowed=allowed
    )[0]


def _with_memory(key, ours, name, theirs, truth):
    memory = {"mb": peak_megabytes(ours), "peer_mb": peak_megabytes(theirs)}
    return _duel(key, ours, {name: theirs}, truth) | memory


def discrepancy(kernel, key, batch, points, features):
    """The value and its gradient to one set. GeomLoss's is half of ours by definition."""
    torch.manual_seed(0)
    left, right = on_device(torch.randn(2, batch, points, features) / features**0.5)
    right = right + 0.5 / features**0.5
    samples_loss = load_peer("geomloss").SamplesLoss(kernel, blur=1.0, backend="tensorized")

    def step(distance, dtype=torch.float32):
        x = left.to(dtype).detach().requires_grad_()
        value = distance(x, right.to(dtype))
        return value, {"left": torch.autograd.grad(value, x)[0]}

    ours = partial(step, partial(silva.distributional_discrepancy, kernel=kernel))
    theirs = partial(step, lambda x, y: 2 * samples_loss(x, y).mean())
    return _with_memory(key, ours, "tensorized", theirs, ours(torch.float64))


def spectral_layer(key, batch, channels, side, modes):
    """Forward and backward, each library in its own layout. We halve the spectrum along the height and
    NeuralOperator along the width, so it sees transposed fields."""
    torch.manual_seed(0)
    layer = SpectralConvolution(channels, (modes, modes)).to(measure.device)
    peer_class = load_peer("neuralop.layers.spectral_convolution").SpectralConv
    peer = peer_class(channels, channels, (2 * modes, 2 * modes - 1), bias=False).to(measure.device)
    peer.weight.tensor.data = torch.view_as_complex(layer.weight.data).permute(2, 3, 1, 0).contiguous()
    field, cotangent = on_device(torch.randn(2, batch, side, side, channels))

    def step(module, x, cotangent, order=(0, 1, 2, 3)):
        x = x.detach().requires_grad_()
        output = module(x)
        gradients = torch.autograd.grad(output, [x, *module.parameters()], cotangent)
        return output.permute(order), {"field": gradients[0].permute(order)}

    turn = (0, 3, 2, 1)
    theirs = partial(step, peer, *(t.permute(turn).contiguous() for t in (field, cotangent)), turn)
    truth = step(copy.deepcopy(layer).double(), field.double(), cotangent.double())
    ours = partial(step, layer, field, cotangent)
    return _with_memory(key, ours, "dense weights", theirs, truth)


def _robertson(a, b, c):
    first, last = 1e4 * b * c - 0.04 * a, 3e7 * b * b
    return first, -first - last, last


def _scipy_radau(starts, end, tolerance):
    """The systems as one, with an exact block-diagonal Jacobian."""
    count = len(starts)

    def jacobian(_, y):
        (_, b, c), zero = y.reshape(count, 3).T, np.zeros(count)
        first, last = np.stack((zero - 0.04, 1e4 * c, 1e4 * b), 1), np.stack((zero, 6e7 * b, zero), 1)
        blocks = np.stack((first, -first - last, last), 1)
        return blocks[0] if count == 1 else sparse.bsr_array((blocks, range(count), range(count + 1)))

    def velocity(_, y):
        return np.stack(_robertson(*y.reshape(count, 3).T), 1).ravel()

    options = {"jac": jacobian, "rtol": tolerance, "atol": 1e-3 * tolerance}
    ends = solve_ivp(velocity, (0, end), starts.numpy().ravel(), "Radau", **options).y[:, -1]
    return torch.from_numpy(ends).view(count, 3), {}


def stiff_batch(key, systems, end=100.0):
    """Robertson's kinetics in float64. Both choose their steps; SciPy gets its quickest tolerance that comes
    within three times our error."""
    torch.manual_seed(0)
    starts = torch.zeros(systems, 3, dtype=torch.float64)
    starts[:, 0] = 0.5 + torch.rand(systems)
    y, times = on_device((starts, torch.tensor([0, end])))
    step = silva.SILVAImplicitDAEStep.collocation("radau", 3)

    @torch.no_grad()
    def ours():
        path, _ = step.integrate(
            y, y[:, :0], times, lambda y, _: torch.stack(_robertson(*y)), None, rtol=1e-3
        )
        return path[-1], {}

    tolerances = (1e-2, 3e-3, 1e-3, 5e-4, 3e-4, 2e-4, 1e-4, 3e-5, 1e-5, 1e-6)
    settings = {f"rtol={rtol:g}": partial(_scipy_radau, starts, end, rtol) for rtol in tolerances}
    return _duel(key, ours, settings, _scipy_radau(starts, end, 1e-10), allowed=0)


@torch.no_grad()
def _sample_in_turn(denoiser, x):
    for t, (a, b) in zip(TIMESTEPS, pairwise(NOISE_LEVELS[TIMESTEPS].tolist()), strict=False):
        epsilon = denoiser(x, torch.full((len(x),), t, device=x.device))
        x = (b / a) ** 0.5 * (x - (1 - a) ** 0.5 * epsilon) + (1 - b) ** 0.5 * epsilon
    return x, {}


def sampling(key, batch):
    """The trained diffusion model of the families' table against the plain DDIM loop."""
    model = Bench(next(case for case in CASES if case.name == "deq_ddim")).trained.eval()
    noise = on_device(torch.randn(batch, 64))
    truth = _sample_in_turn(copy.deepcopy(model.denoiser).double(), noise.double())
    settings = {"step by step": partial(_sample_in_turn, model.denoiser, noise)}
    return _duel(key, torch.no_grad()(lambda: (model(noise), {})), settings, truth)


def jobs():
    def rows(prefix, function, sizes):
        keyed = {f"parts/{prefix}/{'x'.join(map(str, size))}": size for size in sizes}
        return {key: partial(function, key, *size) for key, size in keyed.items()}

    for kernel in ("energy", "gaussian"):
        sizes = ((12, 40, 2), (6, 300, 3), (1, 3000, 3), (6, 300, 48))
        yield rows(f"geomloss/{kernel}", partial(discrepancy, kernel), sizes)
    yield rows("neuraloperator", spectral_layer, ((4, 12, 20, 5), (10, 28, 48, 10), (10, 28, 152, 10)))
    yield rows("radau", stiff_batch, ((1,), (30,), (300,), (3000,)))
    yield rows("sequential", sampling, ((1,), (48,)))
