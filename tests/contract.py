"""How a family joins the contract test: a file in `tests/cases` with a list `CASES` of these."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import torch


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
