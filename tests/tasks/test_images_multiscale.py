import torch

from silva_networks.tasks.builtin import idx
from silva_networks.tasks.run import runs
from silva_networks.tasks.run.settings import make_request


def test_it_learns_which_half_is_bright(tmp_path, monkeypatch):
    labels = torch.arange(48) % 2
    pixels = ((torch.arange(28) // 14 == labels[:, None])[..., None].expand(-1, 28, 28) * 255).byte()
    monkeypatch.setattr(idx, "read_mnist", lambda root, part: (pixels, labels))
    record = runs.run(make_request("mnist", "mdeq_vision", tmp_path, epochs=10), tmp_path / "run")
    assert record["failed_solves"] == 0
    assert record["solves"]["backward"]["solves"] == 10
    assert record["metrics"]["test_accuracy"] == 1
