"""A user's own map, forward plus exact backward: our default against each peer's fastest setting."""

import copy
import sys

import torch
from harness import (
    PEER_BUDGET,
    TOL,
    fastest,
    load_peer,
    peer_config,
    print_summary,
    print_table,
    race,
    relative_error,
)
from torch import nn
from torch.nn import functional as F

import silva_networks as silva


class DenseMap(nn.Module):
    """tanh(zW + x). W has singular values `radius`, or if symmetric eigenvalues up to it."""

    def __init__(self, width, radius, symmetric=False):
        super().__init__()
        q = torch.linalg.qr(torch.randn(width, width)).Q
        self.weight = nn.Parameter(
            radius * (q * torch.linspace(0, 1, width) @ q.T if symmetric else q).contiguous()
        )

    def forward(self, z, x):
        return torch.tanh(z @ self.weight + x)


class ConvolutionMap(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.norms = nn.ModuleList(nn.GroupNorm(4, channels) for _ in range(2))

    def forward(self, z, x):
        hidden = self.norms[0](F.silu(self.convs[0](z)))
        return self.norms[1](F.silu(x + self.convs[1](hidden)))


class AttentionMap(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out, self.norm = (
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
            nn.LayerNorm(width),
        )
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, z, x):
        q, k, v = self.qkv(z).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        hidden = x + 0.5 * z + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return self.norm(hidden + self.mlp(hidden))


def uneven(batch, width):
    """Large inputs saturate tanh and converge at once; one sample in eight stays near-linear."""
    return torch.randn(batch, width) * torch.where(torch.arange(batch) % 8 == 0, 0.01, 3.0)[:, None]


CASES = {
    "dense 32 × 64, easy": lambda: (DenseMap(64, 0.7), torch.randn(32, 64)),
    "dense 32 × 64, nearly singular": lambda: (DenseMap(64, 0.99, True), 0.01 * torch.randn(32, 64)),
    "dense 256 × 512, easy": lambda: (DenseMap(512, 0.7), torch.randn(256, 512)),
    "dense 256 × 512, nearly singular": lambda: (DenseMap(512, 0.99, True), 0.01 * torch.randn(256, 512)),
    "dense 256 × 256, uneven batch": lambda: (DenseMap(256, 0.99, True), uneven(256, 256)),
    "convolution, GroupNorm, 16 × 32 × 16²": lambda: (ConvolutionMap(32), torch.randn(16, 32, 16, 16)),
    "attention, 16 × 64 × 64": lambda: (AttentionMap(64), torch.randn(16, 64, 64)),
}


class Counted(nn.Module):
    """Counts evaluations and Jacobian products alike for every library, in rows per sample."""

    def __init__(self, module, batch):
        super().__init__()
        self.module, self.batch, self.forward_calls, self.products = module, batch, 0.0, 0.0

    def forward(self, z, x):
        self.forward_calls += len(z) / self.batch
        image = self.module(z, x)
        if image.requires_grad:
            image.register_hook(self._count)
        return image

    def _count(self, grad):
        if grad is not None:
            self.products += len(grad) / self.batch


def ours(**options):
    config = silva.SolverConfig(anderson_batch_dims=1, **options)
    return lambda f, x: silva.solve_equilibrium(f, torch.zeros_like(x), config, args=(x,)).z


def torchdeq(forward, backward):
    deq = load_peer("torchdeq").get_deq(
        **{"f_solver": forward, "b_solver": backward, "ift": True},
        **{f"{d}_{k}": v for d in "fb" for k, v in {"tol": TOL, "stop_mode": "rel"}.items()},
        # Its Broyden allocates memory for the whole budget.
        f_max_iter=100 if forward == "broyden" else PEER_BUDGET,
        b_max_iter=100 if backward == "broyden" else PEER_BUDGET,
    )
    return lambda f, x: deq(lambda z: f(z, x), torch.zeros_like(x))[0][-1]


def silva_networks(forward, backward):
    solve, config = load_peer("silva_networks").solve_equilibrium, peer_config(forward, backward)
    return lambda f, x: (
        solve(lambda z: f(z, x), torch.zeros_like(x), config, params=f.parameters(), tensors=(x,)).z
    )


PEERS = {
    "TorchDEQ": (torchdeq, *[["fixed_point_iter", "anderson", "broyden"]] * 2),
    "silva-networks": (
        silva_networks,
        ["picard", "anderson", "broyden"],
        ["picard", "anderson", "broyden", "gmres"],
    ),
}


def measure(name):
    torch.manual_seed(0)
    module, x = CASES[name]()
    weights = torch.randn_like(x)

    def step(solve, f=module, x=x):
        x = x.detach().requires_grad_()
        z = solve(f, x)
        return z.detach(), torch.autograd.grad((z * weights).sum(), [x, *f.parameters()])

    state, gradient = step(ours(), copy.deepcopy(module).double(), x.double())

    def is_accurate(result):
        return relative_error(result[:1], [state]) < 1e-3 and relative_error(result[1], gradient) < 2e-3

    entrants = {"ours": ("auto", ours())}
    for peer, (build, forwards, backwards) in PEERS.items():
        # The two solves are independent, so the fastest pair is the fastest of each.
        with torch.no_grad():
            solvers = {f: build(f, backwards[0]) for f in forwards}
            settings = {f: lambda solve=solve: solve(module, x) for f, solve in solvers.items()}
            forward = fastest(settings, lambda z: relative_error([z], [state]) < 1e-3)
        pairs = [(forward, b) for b in backwards if forward] + [("picard", "unrolled")] * (
            build is silva_networks
        )
        solvers = {" + ".join(pair): build(*pair) for pair in pairs}
        if best := fastest({k: lambda solve=solve: step(solve) for k, solve in solvers.items()}, is_accurate):
            entrants[peer] = (best, solvers[best])

    times = race(*(lambda solve=solve: step(solve) for _, solve in entrants.values()), budget=3)
    rows = []
    for (library, (setting, solve)), seconds in zip(entrants.items(), times, strict=True):
        counted = Counted(module, len(x))
        with silva.SolveRecorder() as recorder:
            error = relative_error(step(solve, counted)[1], gradient)
        if library == "ours":  # Hooks miss the products that we take without autograd.
            counted.products = recorder.backward.iterations + 2
        counts = f"{counted.forward_calls:.0f} + {counted.products:.0f}"
        rows.append(
            [
                name,
                library,
                setting,
                f"{1e3 * seconds:.2f}",
                f"{seconds / times[0]:.2f}×",
                counts,
                f"{error:.0e}",
            ]
        )
    return rows, min(times[1:]) / times[0]


def main(pattern=""):
    rows, ratios = zip(*(measure(name) for name in CASES if pattern in name), strict=True)
    header = ["map", "library", "setting", "ms", "over ours", "evaluations + products", "gradient error"]
    print_table("A user's own map", header, [row for case in rows for row in case])
    print_summary(ratios)


if __name__ == "__main__":
    main(*sys.argv[1:])
