"""Run the named benchmarks, or all of them, each in a process of its own."""

import platform
import subprocess
import sys
from pathlib import Path

import torch

SCRIPTS = {
    path.stem: path
    for path in sorted(Path(__file__).parent.glob("*.py"))
    if path.stem != "run" and "def main(" in path.read_text("utf-8")
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(SCRIPTS)
    if unknown := sorted(set(names) - set(SCRIPTS)):
        sys.exit(f"Unknown benchmarks {unknown}; choose from {', '.join(SCRIPTS)}.")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {platform.machine()}", flush=True)
    sys.exit(max(subprocess.run([sys.executable, SCRIPTS[name]]).returncode for name in names))
