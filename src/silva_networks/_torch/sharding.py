"""Keeps communication between processes out of a solve.

Each process takes the steps that its own samples need. A map that communicates would pair one
process's step with another's next layer, which hangs or mixes up their data. Only private names list
the process groups and count their collectives.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import distributed, nn

_SHARD_OUTSIDE = "Shard the equilibrium model as a whole: every step needs all of the map's weights anyway."
# By name, because importing these classes is slow.
_REMEDIES = {
    "FSDPModule": _SHARD_OUTSIDE,
    "FullyShardedDataParallel": _SHARD_OUTSIDE,
    "DistributedDataParallel": "Wrap the whole model in DistributedDataParallel, and no part of it.",
    "SyncBatchNorm": "Use BatchNorm or GroupNorm there; SyncBatchNorm is safe outside the map.",
}


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def check_local(part: object) -> None:
    """`part` is called, or has its weights read, inside a solve, so it must not communicate."""
    if not is_distributed() or not isinstance(part, nn.Module):
        return
    for module in part.modules():
        if isinstance(module, nn.SyncBatchNorm) and not (
            module.training and distributed.get_world_size() > 1
        ):
            continue
        for kind in type(module).__mro__:
            if kind.__name__ in _REMEDIES:
                raise _refusal(f"Its {type(module).__name__} does", _REMEDIES[kind.__name__])


@contextmanager
def no_collectives() -> Iterator[None]:
    """Round the map's first call, which all processes still make together, and so all raise."""
    before = _collectives()
    yield
    if _collectives() != before:
        raise _refusal("This one ran a collective", "Move the collective out of the map.")


def _collectives() -> int:
    count = 0
    for group in distributed.distributed_c10d._world.pg_map if is_distributed() else ():
        with suppress(RuntimeError):  # Not every backend counts them.
            count += group._get_sequence_number_for_group() * (group.size() > 1)  # type: ignore[attr-defined]
    return count


def _refusal(culprit: str, remedy: str) -> NotImplementedError:
    return NotImplementedError(
        "An equilibrium's map cannot communicate between processes, because each takes its own "
        f"number of steps. {culprit}. {remedy}"
    )
