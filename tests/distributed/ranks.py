"""Trains on two gloo processes over loopback, and compares their gradients with one process's.

Every scenario shares one pair of processes. An outcome is `exact`, `refused` (our own error), or
what went wrong.
"""

import copy
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

import torch
from families.test_contract import CASES, Trial, build
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import silva_networks as silva
from silva_networks.families.registry import find_family

RANKS = (0, 1)


@cache
def outcomes():
    """{scenario: {wrapping: outcome}}, where a scenario is a family's key or one of `OWN`."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, folder]
        with subprocess.Popen(command, env=environment, start_new_session=True) as launcher:
            try:
                assert launcher.wait(timeout=240) == 0
            except subprocess.TimeoutExpired:
                os.killpg(launcher.pid, signal.SIGKILL)
                raise
        first, second = (json.loads(Path(folder, f"{rank}.json").read_text()) for rank in RANKS)
    assert first == second
    return first


def family_outcomes():
    """{family key: {"DDP": outcome, "FSDP2": outcome}}, and likewise for `DEQLayer`."""
    keys = ("DEQLayer", *silva.available_silva_families())
    return {key: {name: outcomes()[key][name] for name in ("DDP", "FSDP2")} for key in keys}


class Cell(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.linear, self.middle = nn.Linear(6, 6), middle

    def forward(self, z, x):
        return torch.tanh(0.5 * self.middle(self.linear(z)) + x)


class Own(nn.Module):
    """A `DEQLayer` between two layers. Large inputs saturate it, and so take fewer steps."""

    def __init__(self, middle=nn.Identity, return_result=False):
        super().__init__()
        self.source, self.readout = nn.Linear(3, 6), nn.Linear(6, 1)
        self.layer, self.return_result = silva.DEQLayer(Cell(middle())), return_result

    def forward(self, x):
        x = self.source(x)
        z = self.layer(torch.zeros_like(x), x, return_result=self.return_result)
        if self.return_result:  # A wrapper must find the tensors inside a result.
            z.z = self.readout(z.z)
            return z
        return self.readout(z)

    def batch(self, rank):
        return torch.randn(4, 3) * (0.1, 10.0)[rank]


class Family(nn.Module):
    """A case's model, with a trained gain on each side."""

    def __init__(self, case):
        super().__init__()
        self.case, self.layer, self.gains = case, build(case), nn.Parameter(torch.ones(2))

    def forward(self, trial):
        first, *others = trial.inputs
        first = first * self.gains[0] if first.is_floating_point() else first
        return self.gains[1] * self.case.call(self.layer, first, *others, **trial.keywords)

    def batch(self, rank):
        return Trial(self.case)


class Averaged(nn.Module):
    def forward(self, values):
        mean = values.detach().mean()
        distributed.all_reduce(mean)
        return values + 0 * mean


class Dynamics(nn.Module):
    """A DAE step whose equation is a module."""

    def __init__(self):
        super().__init__()
        self.step, self.layer = silva.SILVAImplicitDAEStep(), nn.Linear(3, 3)

    def forward(self, y):
        return self.step(y, y[:, :0], 0.1, lambda y, z: self.layer(y), None).differential

    batch = Own.batch


def ddp(model, part="", **options):
    if not part:
        return DistributedDataParallel(model, **options)
    model.set_submodule(part, DistributedDataParallel(model.get_submodule(part)))
    return model


def fsdp(model, *parts, **options):
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    for part in parts:
        module = fully_shard(model.get_submodule(part), mesh=mesh(), **options)
        if hasattr(module, "implicit_time_derivative"):
            register_fsdp_forward_method(module, "implicit_time_derivative")
    return fully_shard(model, mesh=mesh(), **options)


@cache
def mesh():
    return distributed.init_device_mesh("cpu", (len(RANKS),))


def backward(model, batch, share=1.0):
    output = model(batch)
    (share * getattr(output, "z", output).sin().sum()).backward()


def gradients(model):
    grads = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]


class Comparison:
    """Two steps' gradients of one model, in a single process and under each wrapping."""

    def __init__(self, make):
        torch.manual_seed(0)
        self.model = make()
        self.batches = [[self.model.batch(rank) for rank in RANKS] for _ in range(2)]
        self.expected = None

    def __call__(self, wrap, accumulate=False):
        """With `accumulate`, the first step is under `no_sync`."""
        rank, model = distributed.get_rank(), copy.deepcopy(self.model)
        for module in model.modules():  # So that the ranks take different numbers of steps.
            if isinstance(getattr(module, "config", None), silva.SolverConfig):
                module.config = replace(module.config, tol=(1e-9, 1e-12)[rank])
        try:
            model = wrap(model)
            for step, batches in enumerate(self.batches):
                with model.no_sync() if accumulate and not step else nullcontext():
                    backward(model, batches[rank])
            torch.testing.assert_close(gradients(model), self.alone(), rtol=1e-6, atol=1e-7)
        except Exception as error:
            return "refused" if "cannot communicate" in str(error) else f"{type(error).__name__}: {error}"
        return "exact"

    def alone(self):
        if self.expected is None:
            model = copy.deepcopy(self.model)
            for batch in (batch for batches in self.batches for batch in batches):
                backward(model, batch, 1 / len(RANKS))
            self.expected = gradients(model)
        return self.expected


def steps_differ(compare):
    with silva.SolveRecorder() as health:
        backward(copy.deepcopy(compare.model), compare.batches[0][distributed.get_rank()])
    counts = [None, None]
    distributed.all_gather_object(counts, (health.forward.iterations, health.backward.iterations))
    return all(first != second for first, second in zip(*counts, strict=True))


def preset_stays_in_step():
    """The preset's steps depend on a rank's data, and yet the ranks must end with the same weights."""
    torch.manual_seed(0)
    own = Own()
    own.layer.config = silva.SolverConfig.for_training()
    model = ddp(own)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(10):
        optimizer.zero_grad()
        backward(model, own.batch(distributed.get_rank()))
        optimizer.step()
    weights = [None, None]
    distributed.all_gather_object(weights, nn.utils.parameters_to_vector(own.parameters()).tolist())
    return weights[0] == weights[1] and bool(own.layer.training_state.any())


def wrappings(compare):
    whole, layer = compare(fsdp), compare(lambda model: fsdp(model, "layer"))
    return {"DDP": compare(ddp), "FSDP2": layer if whole == "exact" else whole}


def own_scenarios():
    own, results = Comparison(Own), Comparison(partial(Own, return_result=True))
    options = {
        name: partial(ddp, **{name: True})
        for name in ("find_unused_parameters", "static_graph", "gradient_as_bucket_view")
    }
    yield "DEQLayer", {**wrappings(own), "steps differ": steps_differ(own)}
    yield "preset", preset_stays_in_step()
    yield "options", {"no_sync": own(ddp, True), **{name: own(wrap) for name, wrap in options.items()}}
    yield "results", {**wrappings(results), **{name: results(wrap) for name, wrap in options.items()}}
    yield (
        "inside",
        {
            "sharded transition": own(lambda model: fsdp(model, "layer.transition")),
            "sharded part of it": own(lambda model: fsdp(model, "layer.transition.linear")),
            "DDP transition": own(partial(ddp, part="layer.transition")),
            "SyncBatchNorm": Comparison(partial(Own, partial(nn.SyncBatchNorm, 6)))(lambda model: model),
            "all_reduce": Comparison(partial(Own, Averaged))(ddp),
            "sharded dynamics": Comparison(Dynamics)(lambda model: fsdp(model, "layer")),
        },
    )


def family_scenarios():
    cases = {find_family(case.family).key: case for case in reversed(CASES)}
    for key, case in cases.items():
        compare = Comparison(partial(Family, case))
        parts = [name for name, part in compare.model.layer.named_children() if is_shardable(part)]
        inside = {name: compare(lambda model, name=name: fsdp(model, f"layer.{name}")) for name in parts}
        yield key, {**wrappings(compare), **inside}


def is_shardable(module):
    return type(module).forward is not nn.Module.forward and any(True for _ in module.parameters())


def run_rank(rank, folder):
    torch.set_default_dtype(torch.float64)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    address, patience = Path(folder, "store").as_uri(), timedelta(seconds=60)
    distributed.init_process_group("gloo", address, patience, len(RANKS), rank)
    found = dict([*own_scenarios(), *family_scenarios()])
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    distributed.destroy_process_group()


if __name__ == "__main__":
    import torch.distributed.fsdp  # Once, before forking.

    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), len(RANKS), start_method="fork")
