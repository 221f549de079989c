"""Fair timing, equal accuracy and peak memory."""

import os
import signal
import statistics
import time
import warnings
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

ALLOWED_ERROR = 1e-3
device = torch.device("cpu")  # The runner sets it.


def on_device(tree):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def in_float64(tree):
    return pytree.tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, tree)


def clock():
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    elif torch.get_num_threads() == 1:  # Then processor time is the wall time of a quiet machine.
        return time.process_time()
    return time.perf_counter()


def timed(function):
    """The seconds that `function()` takes, and its result."""
    start = clock()
    result = function()
    return clock() - start, result


def compile_seconds(function):
    """The processor time of a first call, with that of the compilers that it starts."""
    start = sum(os.times()[:4])
    function()
    return sum(os.times()[:4]) - start


def race(*functions, budget=0.25):
    """Each function's median time. The one that has run least goes next, so that all meet the same
    machine. Each runs for `budget` seconds and three times, or less often if that takes over a second."""
    times = [[] for _ in functions]
    while waiting := [
        pair
        for pair in zip(times, functions, strict=True)
        if sum(pair[0]) < (budget if len(pair[0]) >= 3 else max(budget, 1))
    ]:
        turns, function = min(waiting, key=lambda pair: sum(pair[0]))
        turns.append(timed(function)[0])
    return [statistics.median(turns) for turns in times]


def relative_error(values, truth):
    """Over a list of tensors, as if they were one vector. What is not finite is infinitely wrong."""
    value, exact = (
        torch.cat([part.detach().cpu().double().flatten() for part in parts]) for parts in (values, truth)
    )
    return float(((value - exact).norm() / exact.norm()).nan_to_num(torch.inf, torch.inf))


class Trial(NamedTuple):
    name: str
    seconds: float
    error: float


@contextmanager
def _time_limit(seconds):
    deadline = clock() + seconds

    def check(*_):
        if clock() > deadline:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise TimeoutError

    signal.signal(signal.SIGALRM, check)
    # The alarm may come while the callee has autograd switched off.
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        signal.setitimer(signal.ITIMER_REAL, seconds, 0.005)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def search(names, prepare, error_of, allowed, patience, tighter=()):
    """Trials of the functions `prepare(name)`, the best first: the accurate ones by speed, or without any,
    by speed those within twice the least error.

    A setting is dropped if it raises, outlasts `patience` seconds, or takes half as long again as an
    accurate one. `tighter` maps names to the same settings at a tighter tolerance, at which the two nearest
    misses are tried again if they were quick enough to win.
    """
    trials = []

    def to_beat():
        return min((trial.seconds for trial in trials if trial.error <= allowed), default=patience)

    def attempt(name):
        function, limit = prepare(name), min(patience, 1.5 * to_beat() + 0.005)
        # A peer raises on a singular matrix, say, or an option that it refuses.
        with suppress(RuntimeError, ValueError, TimeoutError), warnings.catch_warnings(action="ignore"):
            with _time_limit(limit):
                seconds, result = timed(function)
            trials.append(Trial(name, seconds, error_of(result)))

    for name in names:
        attempt(name)
    misses = [t for t in trials if t.error > allowed and t.seconds < to_beat() and t.name in tighter]
    for miss in sorted(misses, key=lambda trial: trial.error)[:2]:
        attempt(tighter[miss.name])
    least = min((trial.error for trial in trials), default=0)
    fit = sorted(
        (trial for trial in trials if trial.error <= (allowed if least <= allowed else 2 * least)),
        key=lambda trial: trial.seconds,
    )
    if len(fit) > 1 and fit[0].seconds < 0.3:  # One turn is too noisy to rank these.
        close = [trial for trial in fit if trial.seconds < 1.5 * fit[0].seconds + 0.005][:4]
        times = race(*(prepare(trial.name) for trial in close), budget=0.02)
        fit[: len(close)] = (trial._replace(seconds=t) for trial, t in zip(close, times, strict=True))
    return sorted(fit, key=lambda trial: trial.seconds)


def peak_megabytes(function):
    """The most that `function()` holds at once in tensors of its own making."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        function()
        return (torch.accelerator.max_memory_allocated(device) - before) / 1e6
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Silent.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(changes, initial=0)) / 1e6
