"""How a family joins the contract test: a file in `tests/cases` with a list `CASES` of these."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import silva_networks as silva


def _along_rows(inputs, index):
    return [value[index : index + 1] for value in inputs]


@dataclass(frozen=True)
class Case:
    """One small configuration of a family.

    Attributes:
        arguments: Builds the constructor's keywords.
        inputs: Builds the positional inputs, in the default dtype.
        keywords: Builds further inputs.
        certified: Whether the family promises a solution for any weights.
        parts: Keywords of replaceable parts. Each is the attribute of that name unless mapped.
        sample: The inputs of one sample, whose output must be that row of the batch's. None where
            rows are coupled; the family's own tests then cover batches.
        call: Gives the tensor to check.
        solves: Whether it solves to a tolerance, and not by a fixed number of steps.
        exact: Whether its gradient is the derivative of its output. If not, its own tests say what is.
    """

    family: str
    arguments: Callable[[], dict]
    inputs: Callable[[], list]
    label: str = "default"
    keywords: Callable[[], dict] = dict
    certified: bool = False
    parts: tuple[str, ...] = ()
    attributes: dict[str, str] = field(default_factory=dict)
    sample: Callable[[list, int], list] | None = _along_rows
    call: Callable[..., torch.Tensor] = lambda model, *inputs, **keywords: model(*inputs, **keywords)
    solves: bool = True
    exact: bool = True

    def __str__(self):
        return f"{self.family}-{self.label}"


def all_cases():
    files = sorted((Path(__file__).parent / "cases").glob("*.py"))
    return [case for path in files for case in import_module(f"cases.{path.stem}").CASES]


def build(case, perturb=0.05, **arguments):
    model = silva.silva_equilibrium_model(case.family, **{**case.arguments(), **arguments})
    with torch.no_grad():  # A zero initialisation would hide errors.
        for parameter in model.parameters():
            parameter.add_(perturb * torch.randn_like(parameter))
    return model


class Trial:
    """A case's inputs, and a fixed random weighting of its output."""

    def __init__(self, case):
        self.case, self.inputs, self.keywords = case, case.inputs(), case.keywords()
        self.weights = None

    def to(self, device):
        moved = copy.copy(self)
        given = (self.inputs, self.keywords, self.weights)
        moved.inputs, moved.keywords, moved.weights = tree_map_only(
            torch.Tensor, lambda t: t.detach().to(device), given
        )
        return moved

    def __call__(self, model):
        return self.case.call(model, *self.inputs, **self.keywords)

    def loss(self, model):
        return self._weigh(self(model))

    def _weigh(self, output):
        if self.weights is None:
            self.weights = torch.randn_like(output)
        return (output * self.weights).sum()

    def leaves(self, model):
        given = [*self.inputs, *self.keywords.values()]
        floats = [v.requires_grad_() for v in given if isinstance(v, torch.Tensor) and v.is_floating_point()]
        return [*floats, *(parameter for parameter in model.parameters() if parameter.requires_grad)]

    def gradients(self, model, **options):
        return torch.autograd.grad(self.loss(model), self.leaves(model), materialize_grads=True, **options)

    def with_gradients(self, model):
        leaves = self.leaves(model)
        output = self(model)
        return output, torch.autograd.grad(self._weigh(output), leaves, materialize_grads=True)


def assert_near(actual, expected, tolerance, label=""):
    """An output, or an output and its gradients: each within `tolerance`, relative to its norm."""
    for pair in zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]:
        got, wanted = (torch.cat([t.detach().cpu().flatten() for t in tree_leaves(part)]) for part in pair)
        error = float((got - wanted).norm() / wanted.norm().clamp_min(1e-6))
        assert error <= tolerance, f"{label}: off by {error:.2g}"
