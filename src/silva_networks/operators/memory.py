"""Refusing an allocation that cannot fit, before the system kills the process for making it."""

from __future__ import annotations

import math
import os
from pathlib import Path

import torch

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ALWAYS_FITS = 1 << 26


def check_fits(what: str, size: int, device: torch.device, remedy: str) -> None:
    """Raise `MemoryError` if `size` bytes are more than `device` has."""
    if size > _ALWAYS_FITS and size > (capacity := _capacity(device)):
        raise MemoryError(
            f"{what} needs {size / 1e9:,.1f} GB of memory; {device} has {capacity / 1e9:,.1f} GB. {remedy}"
        )


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return math.inf
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for path in map(Path, _CONTAINER_LIMITS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limit for limit in limits if limit > 0)
