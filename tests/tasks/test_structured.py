import re
import runpy
from pathlib import Path

import pytest
from tiny_tasks import write_mnist

import silva_networks as silva
from silva_networks import structured_equilibria
from silva_networks.tasks.run.runs import run
from silva_networks.tasks.run.settings import make_request


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("pcdeq", {}), ("nemon", {}), ("mondeq_conv", {"state_dim": 8}), ("mdeq_vision", {"channels": [8, 8]})],
)
def test_mnist_recipes_learn(tmp_path, family, sizes):
    write_mnist(tmp_path / "data", counts=(48, 12))
    record = run(make_request("mnist", family, tmp_path / "data", epochs=12, **sizes), tmp_path / "run")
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
