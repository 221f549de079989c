"""Runs in real processes: killed, racing for a folder, and sharing the work over loopback."""

import multiprocessing
import socket
import time

import pytest
import torch
from tiny_tasks import as_a_process, invoke, outcome, write_mnist

from silva_networks.tasks.run import folder
from silva_networks.tasks.run.evaluation import evaluate
from silva_networks.tasks.run.experiment import experiments
from silva_networks.tasks.run.settings import request_of

pytestmark = pytest.mark.usefixtures("no_report")

_PATIENCE = 240  # Seconds; only a hang takes so long.


@pytest.fixture
def start(tmp_path):
    """Starts `silva train`. For mnist there are 101 training, 9 validation and 261 test images."""
    write_mnist(tmp_path / "data", counts=(110, 261))
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(
        ["silva_networks.tasks.run.runs", "silva_networks.cli", "torch._dynamo", "sklearn.datasets"]
    )

    def start(flags, out, **environment):
        task = [] if "digits" in flags else ["mnist", "--data", tmp_path / "data"]
        arguments = ["train", *task, "--out", tmp_path / out, *flags.split()]
        log = tmp_path / f"{len(started)}.log"
        environment |= {"GLOO_SOCKET_IFNAME": loopback(), "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        started.append(process := context.Process(target=as_a_process, args=(arguments, environment, log)))
        process.start()
        process.log = log
        return process

    yield start
    for process in started:
        process.kill()


def loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def ended(*processes):
    """Their exit codes, and all that they wrote."""
    for process in processes:
        process.join(_PATIENCE)
    return [process.exitcode for process in processes], "".join(p.log.read_text() for p in processes)


def wait_for_step(out, step):
    deadline = time.monotonic() + _PATIENCE
    while not (out / folder.CHECKPOINT).exists() or folder.read_checkpoint(out)[0]["standing"]["step"] < step:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def as_torchrun(start, flags, out):
    shared = {"MASTER_PORT": free_port(), "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}
    sizes = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return [start(flags, out, RANK=rank, LOCAL_RANK=rank, **shared, **sizes) for rank in "01"]


def test_a_killed_run_resumes_exactly_and_a_second_run_is_kept_out(start, tmp_path):
    flags = "--state-dim 4 --epochs 20 --batch-size 26 --checkpoint-every 0"
    codes, output = ended(start(flags, "whole"), start(flags, "whole"))
    assert sorted(codes) == [0, 1], output
    for step in (5, 30):  # With a checkpoint at each step, the kill often lands in a write.
        process = start(f"{flags} --resume", "killed")
        wait_for_step(tmp_path / "killed", step)
        process.kill()
        assert ended(process)[0] == [-9]
    assert "Resuming after step" in invoke("train", "--resume", tmp_path / "killed").output
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")


def test_two_nodes_train_on_every_row_once(start, tmp_path):
    # Nothing in a step of this task is random, so shares of 47 and 46 rows must add up to the whole.
    flags, port = "digits --state-dim 4 --epochs 1 --batch-size 100 --tol 1e-6", free_port()
    codes, output = ended(*(start(f"{flags} --nodes 2", "two", NODE_RANK=n, MASTER_PORT=port) for n in "01"))
    assert codes == [0, 0], output
    invoke("train", *flags.split(), "--out", tmp_path / "one")
    weights = (folder.read_weights(tmp_path / name) for name in ("one", "two"))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def test_two_devices_write_one_folder_and_score_every_row_once(start, tmp_path):
    # Batches of 13 and 12 rows, shared unevenly; and three test batches, so that one process takes two.
    flags = "--family mdeq_vision --channels 4,4 --epochs 3 --batch-size 13 --checkpoint-every 0"
    codes, output = ended(start(f"{flags} --devices 2", "run"))
    assert codes == [0], output
    assert output.count("Saved to") == 1
    record = folder.read_record(tmp_path / "run")
    assert record["settings"]["devices"] == 2
    assert record["solves"]["backward"]["solves"] == 2 * 3 * 8
    experiment = next(experiments(request_of(record["settings"])))
    experiment.model.load_state_dict(folder.read_weights(tmp_path / "run"))
    for name, value in evaluate(experiment.model, experiment.objective, experiment.test).items():
        assert record["metrics"][f"test_{name}"] == pytest.approx(value, rel=1e-6)

    first, second = as_torchrun(start, flags, "killed")
    wait_for_step(tmp_path / "killed", 3)
    second.kill()
    codes, output = ended(first)
    assert codes == [1], output
    assert "Another process of this run stopped" in output
    codes, output = ended(*as_torchrun(start, f"{flags} --resume", "killed"))
    assert codes == [0, 0], output
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "run")
