"""Peak tensor memory on the CPU.

PyTorch has no public counter for it. The profiler's public events sum the allocations of each operation,
which hides the peaks inside one, so this reads the raw events in the undocumented `kineto_results`.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import torch


def peak_bytes(action: Callable[[], object]) -> int:
    """The most memory that tensors made by `action` hold at once."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
