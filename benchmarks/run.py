"""Run benchmarks, and record each row of results under its key.

A filter is words joined by `/`, and selects the rows whose keys have them all:
`mondeq`, `train/usual`, `eignn/train/large/trained`, `maps`. Rows with the word `extra` or `compiled` run
only when a filter has that word. Several runs may share a results file.
"""

import argparse
import importlib
import multiprocessing
import os
import platform
import re
import sys
import time
import traceback
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import measure
import report
import store
import torch
import torch._dynamo  # Optimisers load it. Here it is loaded once, and not by every job.
from peers import load_peer

from silva_networks.families.registry import FAMILIES

# Each has `jobs()`, which yields dictionaries from keys to functions that give a row.
SUITES = (
    "training",
    "families",
    "own_maps",
    "agreement",
    "specialists",
    "layers",
    "commands",
    "extras",
    "recorder",
)
_ON_REQUEST = {"extra", "compiled"}
_JOB_SECONDS = 600


def _machine():
    if measure.device.type != "cpu":
        name = torch.get_device_module(measure.device).get_device_name(measure.device)
    else:
        info = Path("/proc/cpuinfo")
        found = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
        cores = f"{torch.get_num_threads()} of {os.cpu_count()} cores"
        name = f"{found[0] if found else platform.processor()}, {cores}"
    return f"{name}, torch {torch.__version__}"


def _run(job, results):
    warnings.filterwarnings("ignore", "Sparse")
    failed = False
    for key, function in job.items():
        start = time.perf_counter()
        try:
            row = function()
        except Exception as error:
            traceback.print_exc(limit=-1)
            row, failed = {"failure": type(error).__name__}, True
        if row is not None:
            store.write_row(results, key, row | {"machine": _machine()})
            cells = (f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items())
            print(f"{key:36} {'  '.join(cells)}  [{time.perf_counter() - start:.1f} s]", flush=True)
    sys.exit(failed)


def _run_apart(job, results):
    """In a process of its own, so that it starts on a clean heap and its death ends nothing else."""
    process = multiprocessing.get_context("fork").Process(target=_run, args=(job, results))
    for key in job:  # No figure of an earlier run may outlive one that dies.
        store.write_row(results, key, None)
    process.start()
    process.join(_JOB_SECONDS)
    process.kill()
    process.join()
    if process.exitcode < 0:
        for key in job.keys() - store.read_rows(results).keys():
            store.write_row(results, key, {"failure": "killed"})
            print(f"{key:36} killed by signal {-process.exitcode}", flush=True)
    return process.exitcode == 0


def _selects(words, key):
    wanted, parts = set(words.split("/")) - {""}, set(key.split("/"))
    return wanted <= parts and parts & _ON_REQUEST <= wanted


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("filters", nargs="*", default=[""])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--results", type=Path, default=store.RESULTS, help="another file spares the page")
    parser.add_argument("--list", action="store_true", help="print the keys and run nothing")
    parser.add_argument("--search", action="store_true", help="search the peers' settings afresh")
    options = parser.parse_args()
    if not options.search:
        # Another device favours other settings, so it reuses only those of its own results file.
        shipped = store.read_rows(store.RESULTS) if options.device.type == "cpu" else {}
        store.earlier = shipped | (
            store.read_rows(options.results) if options.results != store.RESULTS else {}
        )
    measure.device = options.device
    compiler_cache = TemporaryDirectory()  # An earlier run's cache would hide the compile times.
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": compiler_cache.name, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    load_peer("silva_networks")
    for family in FAMILIES:
        family.load()
    jobs = [job for suite in SUITES for job in importlib.import_module(suite).jobs()]
    for words in options.filters:
        if not any(_selects(words, key) for job in jobs for key in job):
            parser.error(f"No row's key has the words {words!r}. --list prints the keys.")
    start, passed = time.perf_counter(), True
    for job in jobs:
        chosen = {key: job[key] for key in job if any(_selects(words, key) for words in options.filters)}
        if chosen and options.list:
            print(*chosen, sep="\n")
        elif chosen:
            passed &= _run_apart(chosen, options.results)
    if options.results == store.RESULTS and not options.list:
        with store.locked(store.RESULTS):
            report.write_page()
    print(f"{(time.perf_counter() - start) / 60:.1f} minutes" + ("" if passed else "; some rows failed"))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
