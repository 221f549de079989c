"""`diagnose` on whole models: every family, names, side effects, and what it shows."""

import copy
import math
import random
import runpy
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import silva_networks as silva
from silva_networks import DEQLayer, SolverConfig, diagnose

pytestmark = pytest.mark.cpu("findings are compared on the host")
FILES = sorted((Path(__file__).parents[1] / "cases").glob("*.py"))
CASES = [case for path in FILES for case in runpy.run_path(str(path))["CASES"]]
CERTIFIED = {"mondeq", "mignn", "pcdeq", "nemon", "ignn", "eignn", "mgnni"}


class Cell(nn.Module):
    def __init__(self, *extra):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), *extra)

    def forward(self, z, x):
        return torch.tanh(0.2 * self.body(z) + x)


class Block(nn.Module):
    def __init__(self, transition, **options):
        super().__init__()
        self.deq = DEQLayer(transition, SolverConfig(**options))

    def forward(self, x):
        return self.deq(torch.zeros_like(x), x)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_family(case):
    model = silva.silva_equilibrium_model(case.family, **case.arguments())
    inputs, keywords = case.inputs(), case.keywords()
    diagnosis = diagnose(case.call, model, *inputs, **keywords)
    assert diagnosis.ok, diagnosis
    assert diagnosis[0].name == type(model).__name__
    assert (diagnosis[0].certificate is not None and diagnosis[0].certificate.holds) == (
        case.family in CERTIFIED
    )
    if not case.solves:
        assert diagnosis[0].note
        assert "fixed steps" in diagnosis[0].forward.verdicts
        return
    with torch.inference_mode():
        inferred = diagnose(case.call, model, *inputs, **keywords)
    for finding, again in zip(diagnosis, inferred, strict=True):
        assert finding.backward.ok
        assert again.ok
        assert finding.note == again.note == ""
        assert max(finding.gradient_error.max(), again.state_error.max()) < 1e-3
        torch.testing.assert_close(
            again.spectral_radius,
            finding.spectral_radius,
            rtol=0.02,
            atol=0.01,
            equal_nan=not finding.is_fixed_point,
        )


def test_a_certificate_is_the_familys_own():
    model = silva.SILVAMonotoneOperatorEquilibrium(3, 5, 2, margin=0.3)
    certificate = diagnose(nn.Sequential(model), torch.randn(4, 3))["0"].certificate
    assert certificate.value == pytest.approx(model.operator.monotonicity_certificate().item())


def test_several_and_repeated_equilibria_are_named_by_path():
    first = Block(Cell())
    diagnosis = diagnose(nn.Sequential(first, Block(Cell()), first), torch.randn(3, 4))
    assert [finding.name for finding in diagnosis] == ["0.deq", "1.deq", "0.deq (2)"]
    with pytest.raises(KeyError, match="1.deq"):
        diagnosis["2.deq"]


@pytest.mark.parametrize("budget", [None, 1])
def test_a_nested_equilibrium_is_reported_once(budget):
    model = Block(Cell(Block(Cell(), max_iter=budget, tol=1e-6)), tol=1e-4)
    diagnosis = diagnose(model, torch.randn(2, 4))
    findings = {finding.name: finding.ok for finding in diagnosis}
    assert findings == {"deq": True, "deq.transition.body.1.deq": budget is None}


class Restless(nn.Module):
    """Changes itself in every way that a module can."""

    def __init__(self):
        super().__init__()
        self.count, self.generator, self.last = nn.Buffer(torch.zeros(())), torch.Generator(), None
        self.embedding = nn.Embedding(2, 4, max_norm=0.1)

    def forward(self, x):
        self.count, self.last = self.count + 1, x.detach()
        noise = torch.rand(4, generator=self.generator) + random.random() + np.random.rand()
        return x + noise + self.embedding(torch.tensor(0))


def everything(model):
    gradients = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
    generators = [torch.get_rng_state(), model[0].generator.get_state(), np.random.get_state()[1].copy()]
    return copy.deepcopy(model.state_dict()), gradients, generators, random.getstate()[1], model[0].last


@pytest.mark.parametrize("way", ["module", "no_grad", "inference_mode", "step", "functional_call"])
def test_nothing_is_changed(way):
    cell = Cell(nn.BatchNorm1d(4), nn.Dropout(0.3))
    model, x = nn.Sequential(Restless(), Block(cell), nn.BatchNorm1d(4)), torch.randn(6, 4)
    pending = model(x).square().sum()
    cell.body[0].weight.grad = torch.ones(4, 4)
    others = {name: 0.5 * value.detach() for name, value in model.named_parameters()}
    call = {
        "step": lambda x: model(x).sum().backward(),
        "functional_call": lambda x: torch.func.functional_call(model, others, (x,)),
    }.get(way, model)
    before, parameters = everything(model), list(map(id, model.parameters()))
    with silva.SolveRecorder() as outer, getattr(torch, way, nullcontext)():
        diagnosis = diagnose(call, x.clone())
    assert diagnosis.ok
    assert diagnosis["1.deq"].backward.verdicts == ("converged",)
    assert outer.forward.solves == outer.backward.solves == 0
    assert list(map(id, model.parameters())) == parameters
    assert not nn.modules.module._has_any_global_hook()
    if way == "functional_call":  # What a module assigns to itself there is not undone.
        model[0].count, model[0].last = before[0]["0.count"], before[-1]
    torch.testing.assert_close(everything(model), before, rtol=0, atol=0)
    pending.backward()


@pytest.mark.parametrize("way", ["checkpoint", "reentrant", "vmap", "grad", "method"])
def test_wrapped_calls_give_the_same_findings(way):
    model, x = silva.SILVALayer(3, 5), torch.randn(4, 3, requires_grad=True)
    call = {
        "checkpoint": lambda x: checkpoint(model, x, use_reentrant=False),
        "reentrant": lambda x: checkpoint(model, x, use_reentrant=True),
        "vmap": lambda x: torch.func.vmap(model)(x[:, None]),
        "grad": torch.func.grad(lambda x: model(x).sum()),
        "method": model.forward,
    }[way]
    diagnosis = diagnose(call, x)
    assert diagnosis.ok
    assert diagnosis["SILVALayer"].backward.verdicts == ("converged",) * 4
    torch.testing.assert_close(
        diagnosis[0].spectral_radius, diagnose(model, x)[0].spectral_radius, rtol=1e-4, atol=0
    )


def test_only_errors_that_follow_a_failed_solve_are_caught():
    model = Block(Cell(), on_failure="raise")

    def checked(x):
        if model(x).isnan().any():
            raise ValueError("bad state")

    diagnosis = diagnose(checked, torch.full((2, 4), math.nan))
    assert (diagnosis.ok, diagnosis.stopped_by) == (False, "ValueError: bad state")
    assert diagnosis[0].forward.verdicts == ("non-finite",)
    with pytest.raises(RuntimeError, match="shapes"):
        diagnose(checked, torch.randn(2, 5))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda: silva.SILVADistributionalDEQ(2, 3), (2, 4, 2)),
        (lambda: silva.SILVAHomotopyEquilibrium(3, 4, 2, steps=3), (2, 3)),
    ],
)
def test_paths_that_go_non_finite(model, shape):
    diagnosis = diagnose(nn.Sequential(model()), torch.full(shape, math.nan))
    assert not diagnosis.ok
    assert "non-finite" in diagnosis["0"].forward.verdicts


def test_a_map_that_refuses_the_experiments_keeps_its_record():
    def step(z):
        assert z.abs().max() < 1e3, "too far"
        return 2 * z + 1

    (finding,) = diagnose(DEQLayer(step, SolverConfig("picard", max_iter=4)), torch.zeros(3))
    assert finding.forward.verdicts == ("budget spent",)
    assert "too far" in repr(finding)


def test_a_gradient_that_is_lost_outside_the_solve():
    model = Block(Cell())
    diagnosis = diagnose(lambda x: (0 * model(x)).sqrt().sum(), torch.randn(2, 4))
    assert diagnosis[0].ok
    assert not diagnosis.ok
    assert "gradient is not finite" in str(diagnosis)


def test_no_equilibrium_and_no_samples():
    assert "no equilibrium" in str(diagnose(nn.Linear(2, 2), torch.ones(2)))
    assert "0 samples" in str(diagnose(silva.SILVALayer(2, 3), torch.ones(0, 2)))


def test_names_stay_text_in_a_notebook_and_a_plot():
    from matplotlib.figure import Figure

    name, x = "<b>$\\bad{$", torch.randn(3, 4).index_fill(0, torch.tensor(1), math.nan)
    parts = nn.ModuleDict({name: silva.SILVALayer(4, 4)})
    diagnosis = diagnose(lambda parts, x: parts[name](x), parts, x)
    assert "2 converged, 1 non-finite [1]" in str(diagnosis)
    assert "<b>" not in diagnosis._repr_html_()
    assert "&lt;b&gt;" in diagnosis._repr_html_()
    figure = diagnosis.plot(Figure())
    figure.draw_without_rendering()
    residuals, _, eigenvalues = figure.axes
    assert residuals.get_title("left") == name
    assert len(eigenvalues.lines[0].get_xdata()) == 2 * 4
