"""What every benchmark shares: the peers, fair timing, errors and tables.

The peers are installed apart, in `.peers`, and used only through their public interfaces.
"""

import importlib
import importlib.util
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch

PEERS = Path(__file__).resolve().parents[1] / ".peers"
TOL = 1e-5  # Our default, which the peers are given too.
PEER_BUDGET = 1000
# On one thread, processor time equals the wall time of a quiet machine.
clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter


def load_peer(name):
    """`silva_networks` or `torchdeq`. The former shares our import name, so it gets another."""
    alias = "peer_silva" if name == "silva_networks" else name
    if alias not in sys.modules:
        spec = importlib.util.spec_from_file_location(alias, PEERS / name / "__init__.py")
        sys.modules[alias] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[alias])
    return sys.modules[alias]


def peer_config(solver, backward, batch_dims=1, budget=PEER_BUDGET):
    """A `silva-networks` setting; `backward` is a solver of the implicit gradient, or `unrolled`."""
    mode = {"backward_mode": "implicit", "backward_solver": backward}
    return load_peer("silva_networks").SolverConfig(
        solver=solver,
        max_iter=budget,
        backward_max_iter=min(budget, 200) if backward == "gmres" else budget,
        tol=TOL,
        backward_tol=TOL,
        stop_mode="relative",
        backward_stop_mode="relative",
        anderson_batch_dims=0 if solver == "broyden" else batch_dims,
        **({"backward_mode": backward} if backward == "unrolled" else mode),
    )


def seconds(function):
    start = clock()
    function()
    return clock() - start


def race(*functions, budget=1.5):
    """Each function's median time, taking turns so that all meet the same machine."""
    rounds = max(3, min(200, int(budget / sum(map(seconds, functions)))))
    times = [[seconds(function) for function in functions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def relative_error(values, truth):
    """Over a list of tensors, as if they were one vector."""
    value, exact = (
        torch.cat([part.detach().double().flatten() for part in parts]) for parts in (values, truth)
    )
    return float((value - exact).norm() / exact.norm())


def fastest(settings, is_accurate):
    """The name of the fastest accurate setting, or None. `settings` maps names to functions."""
    times = {}
    for name, function in settings.items():
        start = clock()
        try:
            with warnings.catch_warnings(action="ignore"):
                result = function()
        except RuntimeError:  # A peer's singular matrix, say: that setting does not converge.
            continue
        elapsed = clock() - start
        if is_accurate(result):
            again = elapsed < (0.2 if times else 5)  # The first may have met a cold start.
            times[name] = min(elapsed, seconds(function)) if again else elapsed
    close = [name for name in times if times[name] < 3 * min(times.values())]
    if len(close) > 1:
        times = dict(zip(close, race(*(settings[name] for name in close), budget=0.5), strict=True))
    return min(times, key=times.get, default=None)


def peak_megabytes(script, *args):
    """Run `script` in a new process, where it prints the growth of its peak resident memory."""
    return float(
        subprocess.run([sys.executable, script, *map(str, args)], check=True, capture_output=True).stdout
    )


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_summary(ratios):
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×.")
