"""The `silva` command's entry, which also works where the `train` extra is missing."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec

_TRAIN_EXTRA = (
    "typer rich pydantic lightning safetensors filelock jinja2 sklearn skimage scipy pandas matplotlib "
    "torch_geometric pyarrow openpyxl h5py"
)


def main() -> None:
    if missing := [name for name in _TRAIN_EXTRA.split() if find_spec(name) is None]:
        sys.exit(
            f"The silva command needs the 'train' extra (missing: {', '.join(missing)}). "
            'In its checkout, run:\n  pip install ".[train]"'
        )
    # DDP's and the profiler's notes are for us, not for the user.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    from .cli import app

    app(prog_name="silva")


if __name__ == "__main__":
    main()
