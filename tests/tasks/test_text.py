import json
import math

import pytest
import torch

from silva_networks.tasks.builtin import text
from silva_networks.tasks.catalog import TaskError
from silva_networks.tasks.run import runs
from silva_networks.tasks.run.settings import make_request


def test_it_learns_a_cycle_beside_an_explicit_model_of_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_CONTEXT", 4)
    (path := tmp_path / "cycle.txt").write_text("aé語😀\n" * 120, encoding="utf-8")
    runs.run(make_request("text", data=path, epochs=2), tmp_path / "run")
    record = json.loads((tmp_path / "run" / "run.json").read_text("utf-8"))
    metrics = record["metrics"]
    assert record["failed_solves"] == 0
    assert record["data"]["preprocessing"]["alphabet"] == "\naé語😀"
    assert max(metrics["test_bits_per_character"], metrics["explicit_test_bits_per_character"]) < 0.5
    assert 1 <= metrics["explicit_parameters"] / metrics["parameters"] < 1.01
    # A step holds at least the weights' gradients.
    assert (
        min(metrics["peak_step_megabytes"], metrics["explicit_peak_step_megabytes"])
        > 4 * metrics["parameters"] / 2**20
    )


def test_a_uniform_guess_costs_the_alphabets_bits():
    scores = text.NextCharacter().scores(lambda x: torch.zeros(*x.shape, 5), (torch.randint(5, (2, 4)),))
    assert scores["bits_per_character"].tolist() == pytest.approx([math.log2(5)] * 6)


def test_a_windows_file_reads_the_same(tmp_path):
    (path := tmp_path / "notes.txt").write_bytes("é\r\nb\r\n".encode("utf-8-sig"))
    assert text.read_text(path) == "é\nb\n"


def test_the_default_text_has_each_paragraph_once():
    paragraphs = text.read_text(None).split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "at least 100 characters.*got 0"), ("é".encode("utf-16"), "Save it as UTF-8")],
)
def test_an_unusable_file_is_refused(tmp_path, content, message):
    (path := tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(TaskError, match=message):
        next(text.text(make_request("text", data=path)))
