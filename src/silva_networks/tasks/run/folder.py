"""A run folder's files: written whole or not at all, and checked when read. Nothing here is a pickle."""

from __future__ import annotations

import hashlib
import io
import json
import os
import shlex
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..catalog import TaskError

if TYPE_CHECKING:  # Reading a record must not load torch.
    from torch import Tensor

FORMAT_VERSION = 1
RECORD = "run.json"
WEIGHTS = "weights.safetensors"
REPORT = "report.html"
CHECKPOINT = "checkpoint.zip"
_LOCK = ".lock"
_STATE = "state.json"
_TENSORS = "tensors.safetensors"

_IDENTITY = {"settings": dict, "data_sha256": dict, "environment": dict}
_RECORD_KEYS = {
    **_IDENTITY,
    **dict.fromkeys(("task", "family", "weights_sha256"), str),
    **dict.fromkeys(("constructor", "data", "training", "solves", "metrics", "headline"), dict),
    "splits": list,
}
# "standing" is the format's name for the `TrainState`.
_STATE_KEYS = {**_IDENTITY, "splits": list, "standing": dict, "runtime_seconds": float}


def read_record(path: Path) -> dict[str, Any]:
    """The record of a finished run, from its folder or its `run.json`."""
    file = path if path.is_file() else path / RECORD
    if not file.is_file():
        if (path / CHECKPOINT).exists():
            raise TaskError(f"The run in {path} is not finished. {how_to_resume(path)}")
        raise TaskError(f"Expected a run folder, which holds {RECORD}; {file} does not exist.")
    return _parse(file.read_bytes(), _RECORD_KEYS, f"{file} is not a whole record of a SILVA run")


def read_weights(path: Path) -> dict[str, Tensor]:
    """The weights of a finished run, from its folder or its `run.json`."""
    digest = read_record(path)["weights_sha256"]
    file = (path.parent if path.is_file() else path) / WEIGHTS
    content = file.read_bytes() if file.is_file() else b""
    if hashlib.sha256(content).hexdigest() != digest:
        raise TaskError(
            f"{file} is missing, cut short or from another run: it does not match its record. "
            "Copy it again, or train it again with --repeat."
        )
    return unpack(content)


def read_checkpoint(folder: Path) -> tuple[dict[str, Any], bytes]:
    """The checkpoint's state, and its packed tensors."""
    problem = f"{folder / CHECKPOINT} is cut short, damaged or not a SILVA checkpoint"
    content = (folder / CHECKPOINT).read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:  # It checks each member's CRC.
            state = archive.read(_STATE)
            tensors = archive.read(_TENSORS)
    except Exception as error:  # A damaged archive fails in many ways, and all mean the same.
        raise TaskError(f"{problem}. Copy it again, or start a new run with another --out.") from error
    return _parse(state, _STATE_KEYS, problem), tensors


def read_started(folder: Path) -> dict[str, Any] | None:
    """The record, or else the checkpoint's state; both have the run's settings. None if it has neither."""
    if (folder / RECORD).exists():
        return read_record(folder)
    return read_checkpoint(folder)[0] if (folder / CHECKPOINT).exists() else None


def how_to_resume(folder: Path) -> str:
    """A sentence with the command that resumes the run in `folder`."""
    return f"Go on with: silva train --resume --out {shlex.quote(str(folder))}"


def write_checkpoint(folder: Path, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Replace the folder's checkpoint by a zip file of `state`, as JSON, and `tensors`."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(_STATE, json.dumps({"format_version": FORMAT_VERSION, **state}))
        archive.writestr(_TENSORS, pack(tensors))
    write_atomically(folder / CHECKPOINT, content.getvalue())


def pack(tensors: Mapping[str, Tensor]) -> bytes:
    """`tensors` in the safetensors format."""
    from safetensors.torch import save

    # safetensors refuses tensors that share memory, as tied weights do.
    return save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()})


def unpack(content: bytes) -> dict[str, Tensor]:
    """The tensors that `pack` was given."""
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        return load(content)
    except SafetensorError as error:
        raise TaskError(f"The run's tensors cannot be read: {error}.") from error


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash, a power cut or a full disk, `path` has either its old content or its new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise TaskError(f"{path} could not be written: {error.strerror}.") from error
    with suppress(OSError):  # Windows and some network drives cannot sync a folder.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`, until the block or the process ends. Leaves no empty folder."""
    from filelock import FileLock, Timeout

    new = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise TaskError(f"Another run is using {folder}. Give another --out.") from None
    except OSError as error:
        raise TaskError(
            f"--out must be a folder that can be written to; {folder}: {error.strerror}."
        ) from error
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for path in new:
                path.rmdir()


def _parse(content: bytes, keys: Mapping[str, type], problem: str) -> dict[str, Any]:
    try:
        found = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise TaskError(f"{problem}: {error}.") from error
    version = found.get("format_version") if isinstance(found, dict) else None
    if type(version) is not int or version < 1:
        raise TaskError(f"{problem}: it has no format_version.")
    if version > FORMAT_VERSION:
        raise TaskError(
            f"This run has format version {version}, and this SILVA reads up to {FORMAT_VERSION}. Upgrade it."
        )
    if missing := [key for key, kind in keys.items() if not isinstance(found.get(key), kind)]:
        raise TaskError(f"{problem}: it lacks {', '.join(missing)}.")
    return found
