"""Runs in real processes: killed, racing for a folder, and sharing the work over loopback."""

import multiprocessing
import os
import socket
import time
from unittest import mock

import pytest
import torch
from tiny_tasks import as_a_process, invoke, outcome, write_mnist

from silva_networks.tasks.run import folder
from silva_networks.tasks.run.evaluation import evaluate
from silva_networks.tasks.run.experiment import experiments
from silva_networks.tasks.run.launchers import find_launcher
from silva_networks.tasks.run.settings import request_of

pytestmark = pytest.mark.usefixtures("no_report")

_PATIENCE = 240  # Seconds; only a hang takes so long.


@pytest.fixture
def start(tmp_path):
    """Starts `silva train`. For mnist there are 101 training, 9 validation and 261 test images."""
    write_mnist(tmp_path / "data", counts=(110, 261))
    context = multiprocessing.get_context("forkserver")
    started = []
    # Imported once for all the processes.
    libraries = ["lightning.fabric", "pydantic.type_adapter", "sklearn.model_selection", "sklearn.datasets"]
    context.set_forkserver_preload(
        ["silva_networks.cli", "silva_networks.tasks.run.runs", "torch._dynamo", *libraries]
    )

    def start(flags, out, **environment):
        task = [] if "digits" in flags else ["mnist", "--data", tmp_path / "data"]
        arguments = ["train", *task, "--out", tmp_path / out, *flags.split()]
        log = tmp_path / f"{len(started)}.log"
        environment |= {"GLOO_SOCKET_IFNAME": loopback(), "OMP_NUM_THREADS": "1"}
        if "SLURM_PROCID" not in environment:  # Under srun, the command finds it in the list of nodes.
            environment["MASTER_ADDR"] = "127.0.0.1"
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


def as_srun(start, flags, out, nodes):
    """Two tasks, as one step of a larger job."""
    job = {"SLURM_JOB_NAME": "job", "SLURM_NTASKS": "8", "SLURM_NNODES": "4", "ENVIRONMENT": "BATCH"}
    step = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": str(nodes),
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": free_port(),
    }
    places = [{"SLURM_NODEID": str(rank % nodes), "SLURM_LOCALID": str(rank // nodes)} for rank in (0, 1)]
    return [start(flags, out, SLURM_PROCID=str(rank), **places[rank], **job, **step) for rank in (0, 1)]


def test_a_killed_run_resumes_exactly_and_a_second_run_is_kept_out(start, tmp_path):
    flags = "--state-dim 4 --epochs 15 --batch-size 26 --checkpoint-every 0"
    codes, output = ended(start(flags, "whole"), start(flags, "whole"))
    assert sorted(codes) == [0, 1], output
    for step in (3, 12):  # With a checkpoint at each step, the kill often lands in a write.
        process = start(f"{flags} --resume", "killed")
        wait_for_step(tmp_path / "killed", step)
        process.kill()
        assert ended(process)[0] == [-9]
    assert "Resuming after step" in invoke("train", "--resume", tmp_path / "killed").output
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")


def test_two_nodes_train_on_every_row_once(start, tmp_path):
    # Nothing in a step of this task is random, so shares of 47 and 46 rows must add up to the whole.
    flags = "digits --state-dim 4 --epochs 1 --batch-size 100 --tol 1e-6"
    port = free_port()
    codes, output = ended(*(start(f"{flags} --nodes 2", "two", NODE_RANK=n, MASTER_PORT=port) for n in "01"))
    assert codes == [0, 0], output
    codes, output = ended(*as_srun(start, flags, "srun", nodes=2))
    assert codes == [0, 0], output
    assert output.startswith("Training in")  # Nothing of Lightning's.
    assert outcome(tmp_path / "srun") == outcome(tmp_path / "two")
    invoke("train", *flags.split(), "--out", tmp_path / "one")
    weights = (folder.read_weights(tmp_path / name) for name in ("one", "two"))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def test_two_devices_write_one_folder_and_score_every_row_once(start, tmp_path):
    # Batches of 13 and 12 rows, shared unevenly; and three test batches, so that one process takes two.
    flags = "--family mdeq_vision --channels 4,4 --epochs 3 --batch-size 13 --checkpoint-every 0"
    codes, output = ended(start(f"{flags} --devices 2", "run", SLURM_JOB_NAME="job", SLURM_NTASKS="4"))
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
    codes, output = ended(*as_srun(start, f"{flags} --resume", "killed", nodes=1))
    assert codes == [0, 0], output
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "run")


@pytest.fixture
def slurm():
    """Sets variables, written as in a shell, and takes back all that the run sets too."""
    with mock.patch.dict(os.environ):
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            os.environ.pop(name, None)
        yield lambda variables: os.environ.update(pair.split("=") for pair in variables.split())


@pytest.mark.parametrize("accelerator", ["cpu", "auto"])
@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_NTASKS=4",
        "SLURM_NTASKS=1",
        "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_NTASKS_PER_NODE=4",
        "SLURM_NTASKS=4 SLURM_PROCID=0 ENVIRONMENT=BATCH MASTER_PORT=0",  # A batch script.
        "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",  # srun --ntasks 1
        "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=0",  # srun --pty bash
    ],
)
def test_one_process_ignores_the_cluster(tmp_path, monkeypatch, slurm, variables, accelerator):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "isatty", lambda descriptor: descriptor == 0)
    write_mnist(tmp_path / "data", counts=(24, 12))
    command = ["train", "mnist", "--data", "data", "--state-dim", 4, "--epochs", 1]
    invoke(*command, "--accelerator", accelerator, "--out", "outside")
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another project's")
    slurm(f"SLURM_JOB_NAME=job {variables}")
    result = invoke(*command, "--accelerator", accelerator, "--out", "inside")
    assert result.exit_code == 0, result.output
    assert outcome(tmp_path / "inside") == outcome(tmp_path / "outside")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("SLURM_STEP_NUM_NODES=1", "srun started devices=4 and nodes=1, but the settings ask for devices=3"),
        ("SLURM_STEP_NUM_NODES=2 SLURM_STEP_TASKS_PER_NODE=3,1", "Give srun --ntasks-per-node"),
    ],
)
def test_tasks_that_cannot_train_together_stop_at_once(tmp_path, slurm, variables, message):
    slurm(f"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 {variables}")
    result = invoke("train", "digits", "--devices", 3, "--out", tmp_path / "run")
    assert result.exit_code == 1
    assert message in result.output


def test_each_step_of_each_job_meets_at_a_port_of_its_own(slurm):
    ports = set()
    for job, step in [(7, 0), (7, 1), (8, 0)]:
        slurm(f"SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID={job} SLURM_STEP_ID={step}")
        assert find_launcher() == ("srun", 2, 1)
        ports.add(int(os.environ.pop("MASTER_PORT")))
    assert len(ports) == 3
    assert all(1024 < port < 2**16 for port in ports)
