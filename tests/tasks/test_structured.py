import re
import runpy
from pathlib import Path

import pytest
import torch

import silva_networks as silva
from silva_networks import structured_equilibria
from silva_networks.tasks.run.runs import run
from silva_networks.tasks.run.settings import make_request


def bars(_root, part):
    """Three classes of image, told apart by where a bright bar lies."""
    labels = torch.arange(48 if part == "train" else 12) % 3
    bright = torch.arange(28) // 9 == labels[:, None]
    return (255 * bright).byte()[..., None].expand(-1, 28, 28), labels


@pytest.mark.parametrize("family", ["pcdeq", "nemon", "mondeq_conv"])
def test_mnist_recipes_learn(family, tmp_path, monkeypatch):
    monkeypatch.setattr("silva_networks.tasks.builtin.idx.read_mnist", bars)
    record = run(make_request("mnist", family, tmp_path, epochs=12), tmp_path / "run")
    assert record["metrics"]["test_accuracy"] == 1
    assert record["failed_solves"] == 0
    if family == "nemon":
        certified = [value for name, value in record["metrics"].items() if name.startswith("test_certified")]
        assert certified == sorted(certified, reverse=True)
        assert certified[0] > 0


def test_the_example_improves_every_family(capsys):
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples" / "structured_equilibria.py"), run_name="__main__"
    )
    printed = capsys.readouterr().out
    errors = re.findall(r"error (\S+) -> (\S+)", printed)
    assert len(errors) == 6
    assert all(float(after) < float(before) / 2 for before, after in errors)
    assert re.search(r" ([1-9]\d*) of 40 predictions certified; \1 of those", printed)


def test_the_structured_module_exports_the_same_objects():
    for name in structured_equilibria.__all__:
        assert getattr(structured_equilibria, name) is getattr(silva, name)
