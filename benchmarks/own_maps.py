"""A user's own map, forward plus exact backward, against TorchDEQ, `silva-networks` and Optimistix."""

import copy
import os
from functools import cache, cached_property, partial

import measure
import numpy as np
import store
import torch
import torch._functorch.config
from contest import contest, errors_from, nominal_setting, split
from measure import ALLOWED_ERROR, compile_seconds, search
from peers import BUDGET, TOL, Setting, load_peer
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


class GatedCell(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, width)
        self.candidate = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, z, x):
        gate = torch.sigmoid(self.gate(z) + x)
        return self.norm(gate * torch.tanh(self.candidate(z) + x) + (1 - gate) * x)


class ResidualCell(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norm = nn.LayerNorm(width)

    def forward(self, z, x):
        return self.norm(x + self.mlp(z + x))


class RecurrentCell(nn.GRUCell):
    def forward(self, z, x):
        return super().forward(x, z)


def uneven(batch, width):
    """Large inputs saturate tanh and converge at once; one sample in eight stays near-linear."""
    return torch.randn(batch, width) * torch.where(torch.arange(batch) % 8 == 0, 0.01, 3.0)[:, None]


def _easy(batch, width):
    return DenseMap(width, 0.7), torch.randn(batch, width)


def _nearly_singular(batch, width):
    return DenseMap(width, 0.99, True), 0.01 * torch.randn(batch, width)


_SIZES = ((24, 80), (256, 256), (320, 448))
MAPS = {
    **{f"easy/{batch}x{width}": partial(_easy, batch, width) for batch, width in _SIZES},
    **{f"nearly-singular/{b}x{width}": partial(_nearly_singular, b, width) for b, width in _SIZES},
    "uneven/272x288": lambda: (DenseMap(288, 0.99, True), uneven(272, 288)),
    "convolution/12x24x20x20": lambda: (ConvolutionMap(24), torch.randn(12, 24, 20, 20)),
    "attention/12x48x96": lambda: (AttentionMap(96), torch.randn(12, 48, 96)),
    "gated/40x72": lambda: (GatedCell(72), torch.randn(40, 72)),
    "gated/200x160": lambda: (GatedCell(160), torch.randn(200, 160)),
    "residual/56x88": lambda: (ResidualCell(88), torch.randn(56, 88)),
    "gru/48x104": lambda: (RecurrentCell(104, 104), torch.randn(48, 104)),
}
_IN_JAX = ("easy", "nearly-singular", "uneven")
_COMPILED = ("easy/24x80", "easy/256x256", "nearly-singular/24x80", "gated/40x72", "convolution/12x24x20x20")


def ours(f, x, _parameters, **options):
    config = silva.SolverConfig(anderson_batch_dims=1, **options)
    return silva.solve_equilibrium(f, torch.zeros_like(x), config, args=(x,)).z


def torchdeq(forward, backward, tol=TOL):
    deq = load_peer("torchdeq").get_deq(
        **{"f_solver": forward, "b_solver": backward, "ift": True},
        **{f"{d}_{k}": v for d in "fb" for k, v in {"tol": tol, "stop_mode": "rel"}.items()},
        # Its Broyden allocates memory for the whole budget.
        f_max_iter=100 if forward == "broyden" else BUDGET,
        b_max_iter=100 if backward == "broyden" else BUDGET,
    )
    return lambda f, x, _parameters: deq(lambda z: f(z, x), torch.zeros_like(x))[0][-1]


def silva_networks(forward, backward, tol=TOL):
    solve, config = (
        load_peer("silva_networks").solve_equilibrium,
        Setting(forward, backward, tol=tol).config(),
    )
    return lambda f, x, parameters: (
        solve(lambda z: f(z, x), torch.zeros_like(x), config, params=parameters, tensors=(x,)).z
    )


# The builder, the solvers of either direction, and further backward settings.
PYTORCH_PEERS = {
    "torchdeq": (torchdeq, ["fixed_point_iter", "broyden", "anderson"], []),
    "silva-networks": (silva_networks, ["picard", "broyden", "anderson"], ["gmres", "unrolled"]),
}
_OPTIMISTIX = ["batch + checkpointed", "vmap + GMRES", "batch + GMRES", "vmap + BiCGStab", "batch + BiCGStab"]


class MapBench:
    def __init__(self, name):
        self.name = name
        self._compiled_in_jax = cache(self._compile_in_jax)

    @cached_property
    def problem(self):
        """The module, its input, and the gradient that reaches the solution."""
        torch.manual_seed(0)
        module, x = MAPS[self.name]()
        return [part.to(measure.device) for part in (module, x, torch.randn_like(x))]

    def step(self, solve, problem=None, f=None):
        module, x, cotangent = problem or self.problem
        leaves = [x.detach().requires_grad_(), *module.parameters()]
        z = solve(module if f is None else f, leaves[0], leaves[1:])
        return z.detach(), dict(enumerate(torch.autograd.grad(z, leaves, cotangent)))

    @cached_property
    def truth(self):
        return self.step(ours, [copy.deepcopy(part).double() for part in self.problem])

    @cached_property
    def our_compiled(self):
        step = partial(self.step, partial(ours, compile=True))
        return step, {"compile_seconds": compile_seconds(step)}

    def _contest(self, words, names, prepare):
        step, extras = self.our_compiled if "compiled" in words else (partial(self.step, ours), {})
        error_of = errors_from(self.truth, slack=2)
        key = f"maps/{self.name}/{words}"
        return contest(key, step, error_of(step()), names, prepare, error_of, True, budget=0.4)[0] | extras

    def _pytorch_step(self, peer, name, tol, f=None):
        return partial(self.step, PYTORCH_PEERS[peer][0](*name.split(" + "), tol), f=f)

    def against(self, peer):
        build, solvers, others = PYTORCH_PEERS[peer]
        module, x, _ = self.problem

        # The two solves are independent, so the fastest pair is the fastest of each.
        def forward_only(name):
            solve = build(name, solvers[0])
            return torch.no_grad()(lambda: (solve(module, x, []), {}))

        trials = search(solvers, forward_only, errors_from((self.truth[0], {})), ALLOWED_ERROR, patience=2.5)
        forward = trials[0].name if trials else solvers[0]
        # A state that is near enough may still give a poor gradient, so plain iteration stays in.
        pairs = [*((forward, backward) for backward in solvers + others), (solvers[0], solvers[0])]
        return self._contest(
            peer, list(dict.fromkeys(map(" + ".join, pairs))), partial(self._pytorch_step, peer)
        )

    def compiled_against_pytorch(self, compiles_map):
        """Against the settings of both peers that were best without compiling, on the same map or on
        `torch.compile(map)`."""
        # The peers differentiate one evaluation many times, which donated buffers forbid.
        torch._functorch.config.donated_buffer = False
        f = torch.compile(self.problem[0]) if compiles_map else None
        names = []
        for peer in PYTORCH_PEERS:
            row = store.earlier.get(f"maps/{self.name}/{peer}") or self.against(peer)
            names += [f"{peer}: {split(name)[0]}" for name in (nominal_setting(row), row["setting"])]
        names = list(dict.fromkeys(names))

        def prepare(name, tol):
            return self._pytorch_step(*name.split(": "), tol, f)

        seconds = sum(compile_seconds(prepare(name, TOL)) for name in names if compiles_map)
        words = "compiled/" + ("compiled-map" if compiles_map else "pytorch")
        return self._contest(words, names, prepare) | {"peer_compile_seconds": seconds}

    def against_optimistix(self, words):
        os.environ["EQX_ON_ERROR"] = "nan"  # A linear solver that breaks down is then merely inaccurate.
        return self._contest(words, _OPTIMISTIX, lambda name, tol: partial(self._compiled_in_jax(name), tol))

    def _compile_in_jax(self, name):
        """The step as a function of the tolerance. It solves the batch as one system, or each sample as its
        own under `vmap`. Compiling is not timed."""
        scope, adjoint = name.split(" + ")
        jax, optx, lineax = map(load_peer, ("jax", "optimistix", "lineax"))
        module, x, cotangent = self.problem
        x, weight, cotangent = (jax.numpy.asarray(t.numpy(force=True)) for t in (x, module.weight, cotangent))
        size = float(self.truth[0].square().mean().sqrt())

        def f(z, args):
            return jax.numpy.tanh(z @ args[1] + args[0])

        def solve(x, weight, tol):
            # Its tolerance is by element. This one is the others': relative to the size of the state.
            solver = optx.FixedPointIteration(0, tol * size, optx.rms_norm)
            if adjoint == "checkpointed":
                method = optx.RecursiveCheckpointAdjoint(checkpoints=40)
            else:
                method = optx.ImplicitAdjoint(
                    getattr(lineax, adjoint)(tol, tol, optx.rms_norm, max_steps=100)
                )
            options = {"max_steps": BUDGET, "adjoint": method, "throw": False}
            return optx.fixed_point(f, solver, jax.numpy.zeros_like(x), (x, weight), **options).value

        def both(x, weight, cotangent, tol):
            one = partial(solve, tol=tol)
            z, pullback = jax.vjp(jax.vmap(one, (0, None)) if scope == "vmap" else one, x, weight)
            return z, *pullback(cotangent)

        on_device = cache(jax.numpy.float32)
        compiled = jax.jit(both).lower(x, weight, cotangent, on_device(TOL)).compile()

        def step(tol):
            parts = compiled(x, weight, cotangent, on_device(tol))
            z, *gradients = (torch.from_numpy(np.array(part)) for part in parts)
            return z, dict(enumerate(gradients))

        return step


def jobs():
    for name in MAPS:
        bench = MapBench(name)
        job = {peer: partial(bench.against, peer) for peer in PYTORCH_PEERS}
        if name in _COMPILED:
            job["compiled/pytorch"] = partial(bench.compiled_against_pytorch, compiles_map=False)
            job["compiled/compiled-map"] = partial(bench.compiled_against_pytorch, compiles_map=True)
        # JAX is installed for the CPU, and only the dense map is written in it.
        if name.startswith(_IN_JAX) and measure.device.type == "cpu":
            for words in ("optimistix", "compiled/optimistix")[: 1 + (name in _COMPILED)]:
                job[words] = partial(bench.against_optimistix, words)
        yield {f"maps/{name}/{words}": function for words, function in job.items()}
