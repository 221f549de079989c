import errno
import io
import json
import os
import zipfile
from functools import partial
from itertools import count
from unittest import mock

import pytest
import torch
from tiny_tasks import invoke, outcome, write_cora, write_darcy, write_mnist, write_molecules

from silva_networks.tasks.builtin import deblur, distill, molecules, text
from silva_networks.tasks.catalog import TASKS, TaskError
from silva_networks.tasks.run import folder
from silva_networks.tasks.run.runs import run
from silva_networks.tasks.run.settings import make_request

pytestmark = pytest.mark.usefixtures("no_report")


class Crash(BaseException):
    pass


def crash_after(steps):
    calls = count(1)

    def show(*_):
        if next(calls) == steps:
            raise Crash

    return show


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_mnist(root / "MNIST" / "raw", counts=(24, 12))
    for write in (write_cora, write_darcy, write_molecules):
        write(root)
    rows = "".join(f"{node},{node % 7},{'ab'[node % 2]}\n" for node in range(40))
    (root / "table.csv").write_text(f"name,size,kind\n{rows}")
    (root / "edges.csv").write_text("from,to\n" + "".join(f"{node},{node + 2}\n" for node in range(38)))
    torch.save({"x": (x := torch.rand(20, 8, 8)), "y": x.roll(1, 1)}, root / "fields.pt")
    (root / "notes.txt").write_text("the cat sat on the mat; " * 5)
    return root


@pytest.fixture
def stopped(root, tmp_path):
    """The folder of a run that crashed in its second epoch, and the command that began it."""
    settings = {"epochs": 3, "batch_size": 11, "state_dim": 4, "checkpoint_every": 0}
    with pytest.raises(Crash):
        run(make_request("mnist", data=root, **settings), tmp_path / "run", show=crash_after(4))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    return tmp_path / "run", ["train", "mnist", "--data", root, *flags]


FILES = {"text": "notes.txt", "table": "table.csv", "nodes": "table.csv", "fields": "fields.pt"}
KINDS = {
    "spectral norm": ("mnist", "silva_layer", {"hidden_dim": 4, "batch_size": 11}),
    "the preset": ("mnist", "silva_layer", {"hidden_dim": 4, "batch_size": 4, "preset": "training"}),
    "batch norm, convolutions": ("mnist", "mdeq_vision", {"channels": [4, 4], "batch_size": 11}),
    "a start that drifts": ("digits", "homoode", {"state_dim": 4, "steps": 1, "batch_size": 700}),
    "dropout, patience": ("cora", "eignn", {"epochs": 30, "patience": 3, "learning_rate": 1.0}),
    "splits": ("mutag", "eignn", {"state_dim": 4, "batch_size": 7}),
    "a random penalty": ("darcy", "fno_deq", {"state_channels": 4, "block_depth": 1, "batch_size": 3}),
    "clipping, trained baselines": ("text", "sequence_deq", {"dim": 8, "batch_size": 11}),
    "fresh data": ("van-der-pol", "pideq", {"state_dim": 2, "batch_size": 3200}),
    "a teacher": ("distill", "get", {"hidden_dim": 8, "batch_size": 10}),
    "own table": ("table", "mondeq", {"target": "kind", "id": "name", "state_dim": 4, "batch_size": 10}),
    "own nodes": ("nodes", "ignn", {"target": "kind", "id": "name", "edges": "edges.csv", "epochs": 6}),
    "own fields": ("fields", "fno_deq", {"state_channels": 4, "batch_size": 5}),
    "random patches": ("deblur", "deq_md", {"batch_size": 1, "tol": 1e-2}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_ends_as_an_unbroken_one(root, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(molecules, "_FOLDS", 3)
    monkeypatch.setattr(text, "_EXPLICIT_SHAPES", ((1, 1.0),))
    monkeypatch.setattr(
        distill, "distill", partial(distill.distill, teacher_updates=4, pairs=20, held_out=10)
    )
    for name, value in {"_SIDE": 24, "_PATCH": 12, "_PATCHES": 2, "_RICHARDSON_LUCY_STEPS": 1}.items():
        monkeypatch.setattr(deblur, name, value)
    monkeypatch.setattr(deblur, "_photograph", lambda _: torch.linspace(0.2, 0.8, 2700).view(3, 30, 30))
    task, family, settings = KINDS[kind]
    monkeypatch.chdir(root)
    data = FILES.get(task, "." if TASKS[task].data else None)
    request = make_request(task, family, data, checkpoint_every=0, **{"epochs": 2} | settings)
    steps = []
    run(request, tmp_path / "whole", show=lambda *_: steps.append(None))
    with pytest.raises(Crash):  # Within an epoch, if it has several steps, and within a later split.
        run(request, tmp_path / "broken", show=crash_after(2 * len(steps) // 3 if task == "mutag" else 4))
    run(request, tmp_path / "broken", resume=True, show=lambda *_: steps.pop())
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert len(steps) >= 3  # Those that were not done again.


def test_a_full_disk_at_any_write_loses_only_the_work_since_the_checkpoint(stopped, tmp_path, monkeypatch):
    out, command = stopped
    invoke(*command, "--out", tmp_path / "whole")
    replace = os.replace
    failed = set()

    def fill_once(source, target):
        if target.name not in failed:
            failed.add(target.name)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    monkeypatch.setattr(os, "replace", fill_once)
    for _ in range(4):  # The checkpoint, the weights, the report and the record.
        result = invoke("train", "--resume", out)
        assert result.exit_code == 1
        assert "No space left" in result.output
        assert "Go on with: silva train --resume" in result.output
        assert not list(out.glob(".*"))
    assert "Resuming after step 6" in invoke(*command, "--out", out, "--resume").output
    assert outcome(out) == outcome(tmp_path / "whole")
    assert {path.name for path in out.iterdir()} == {"run.json", "weights.safetensors", "report.html"}


def test_ctrl_c_says_how_to_go_on(stopped, monkeypatch):
    out, _ = stopped
    monkeypatch.setattr(torch.optim.AdamW, "zero_grad", mock.Mock(side_effect=KeyboardInterrupt))
    result = invoke("train", "--resume", out)
    assert result.exit_code == 130
    assert "Stopped. Go on with: silva train --resume" in result.output


def test_a_run_is_never_overwritten(stopped):
    out, command = stopped

    def refused(message, *flags):
        before = {path: path.read_bytes() for path in out.glob("[!.]*")}
        assert message in invoke(*command, "--out", out, *flags).output
        assert {path: path.read_bytes() for path in out.glob("[!.]*")} == before

    refused("never overwritten. Give another --out, or add --resume")
    refused("training.epochs was 3 and is now 4", "--resume", "--epochs=4")
    refused("solver.tol was not set and is now 0.1", "--resume", "--tol=0.1")
    with folder.claim(out):
        refused("Another run is using", "--resume")
    assert invoke("train", "--resume", out, "--checkpoint-every", 60).exit_code == 0
    refused("never overwritten")
    refused("finished already", "--resume")
    refused("seed was 0 and is now 1", "--resume", "--seed=1")


def test_data_may_move_but_not_change(stopped, tmp_path):
    out, _ = stopped
    write_mnist(tmp_path / "other", counts=(24, 14))
    write_mnist(tmp_path / "moved", counts=(24, 12))
    assert (
        "contents of --data differ" in invoke("train", "--resume", out, "--data", tmp_path / "other").output
    )
    assert invoke("train", "--resume", out, "--data", tmp_path / "moved").exit_code == 0


def test_resume_starts_a_run_that_had_no_checkpoint_yet(root, tmp_path):
    assert "whole command" in invoke("train", "--resume", tmp_path / "run").output
    result = invoke("train", "mnist", "--data", root, "--epochs", 1, "--out", tmp_path / "run", "--resume")
    assert result.exit_code == 0
    assert "starts from the beginning" in result.output


def zipped(state, tensors=b""):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("state.json", json.dumps(state))
        archive.writestr("tensors.safetensors", tensors)
    return content.getvalue()


def test_a_damaged_or_foreign_checkpoint_is_named_and_left_alone(stopped):
    out, command = stopped
    path = out / "checkpoint.zip"
    state, _ = folder.read_checkpoint(out)
    good = path.read_bytes()
    middle = path.stat().st_size // 2
    torch.save({"weight": torch.ones(2)}, pickled := io.BytesIO())
    damaged = "checkpoint.zip is cut short, damaged or not a SILVA checkpoint"
    for content, message in [
        (b"", damaged),
        (good[:middle], damaged),
        (good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :], damaged),
        (pickled.getvalue(), damaged),
        (zipped([1]), damaged),
        (zipped({"format_version": 1}), "it lacks settings"),
        (zipped(state | {"format_version": 2}), "format version 2"),
        (zipped(state), "tensors cannot be read"),
        (zipped(state, folder.pack({"model.weight": torch.ones(2)})), "does not fit this task's model"),
    ]:
        path.write_bytes(content)
        result = invoke(*command, "--out", out, "--resume")
        assert (result.exit_code, path.read_bytes()) == (1, content)
        assert message in result.output


def test_a_record_or_weights_that_are_not_whole_are_refused(stopped, tmp_path):
    out, _ = stopped
    with pytest.raises(TaskError, match="not finished.*--resume"):
        folder.read_record(out)
    with pytest.raises(TaskError, match="Expected a run folder"):
        folder.read_record(tmp_path)
    invoke("train", "--resume", out)
    for name, message in (("weights.safetensors", "does not match its record"), ("run.json", "not a whole")):
        (out / name).write_bytes((out / name).read_bytes()[:-9])
        with pytest.raises(TaskError, match=message):
            folder.read_weights(out)


def test_a_failed_solve_stops_with_its_diagnosis_and_keeps_weights_that_solve(root, tmp_path):
    # The first step throws the weights so far that the second has nothing to solve.
    flags = "--family silva_layer --learning-rate 1e38 --schedule constant --checkpoint-every 0"
    result = invoke("train", "mnist", "--data", root, "--batch-size", 4, *flags.split(), "--out", tmp_path)
    assert result.exit_code == 1
    assert "equilibrium: FAILED" in result.output
    assert "The last good checkpoint is kept" in result.output
    state, _ = folder.read_checkpoint(tmp_path)
    assert f"A solve failed at step {state['standing']['step'] + 2}." in result.output
    assert not (tmp_path / "run.json").exists()
