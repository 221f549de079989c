"""A batch whose states are carried from call to call, and whose finished rows are refilled."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._torch import pytree
from .checks import check_counts, check_shape, suggests_keywords
from .state import State


class StatePool:
    """Keeps each sample in the batch, with its state, until it is finished, and then takes in the next.

    Iterating gives `(z, batch)`. Take a few steps from `z`, and hand the new state to `update`. So a hard
    sample stays for many rounds, no work goes to a finished one, and the batch stays full. When the
    data runs out, the batch shrinks, and the iteration ends with its last sample.

    Args:
        batches: Any iterable, such as a `DataLoader`, of tensors or of tuples, lists or dicts of them.
            The first axis holds the samples, and only its size may differ between batches.
        start: `start(batch)` is the first state of those samples, with a row for each. It is called when
            they enter, so a learnt start gets its gradient in that round.
        size: The number of samples that are worked on at once.

    Attributes:
        age: How many rounds each sample of the present batch has been through before. Shape (samples,).

    Raises:
        ValueError: The tensors of a batch, or of its start, differ in their number of rows.
        RuntimeError: A round ended without `update`.

    Examples:
        >>> pool = StatePool([torch.tensor([3.0, 1.0, 2.0])], start=torch.zeros_like, size=2)
        >>> for z, goal in pool:
        ...     print(z.tolist(), goal.tolist())
        ...     pool.update(z + 1, finished=z + 1 == goal)
        [0.0, 0.0] [3.0, 1.0]
        [1.0, 0.0] [3.0, 2.0]
        [2.0, 1.0] [3.0, 2.0]
    """

    @suggests_keywords
    def __init__(self, batches: Iterable[Any], start: Callable[[Any], State], size: int) -> None:
        check_counts(size=size)
        if isinstance(batches, Tensor):
            raise TypeError(
                "batches must be an iterable of batches; got one tensor. Write [x] or x.split(64)."
            )
        if not callable(start):
            raise TypeError(f"start must be a function of the batch; got {type(start).__name__}.")
        self._batches = iter(batches)
        self._start = start
        self._size = size
        self._waiting: Any = None  # Samples that were read and have not entered yet.
        self._z: State = None
        self._batch: Any = None
        self._is_in_round = False
        self.age = torch.zeros(0, dtype=torch.long)

    def __iter__(self) -> Iterator[tuple[State, Any]]:
        return self

    def __next__(self) -> tuple[State, Any]:
        if self._is_in_round:
            raise RuntimeError("Each round of a StatePool must end with pool.update(z, finished).")
        if fresh := self._read(self._size - len(self.age)):
            self._admit(_joined(*fresh))
        if not len(self.age):
            raise StopIteration
        self._is_in_round = True
        return self._z, self._batch

    def update(self, z: State, finished: Tensor) -> None:
        """Ends a round. The finished samples leave, and the others keep their rows of `z`, detached.

        Args:
            z: The new state of the present batch.
            finished: A boolean for each sample. Shape (samples,).

        Raises:
            ValueError: `z` or `finished` does not have a row for each sample.
            TypeError: `finished` is not boolean.
            RuntimeError: This round has been ended already.
        """
        if not self._is_in_round:
            raise RuntimeError("Call pool.update once in each round of `for z, batch in pool`.")
        check_shape("finished", finished, len(self.age))
        if finished.dtype != torch.bool:
            raise TypeError(f"finished must be a boolean tensor; got {finished.dtype}.")
        _count_rows("z", z, len(self.age))
        staying = ~finished
        self._z, self._batch, self.age = pytree.tree_map(
            lambda part: part.detach()[staying.to(part.device)], (z, self._batch, self.age + 1)
        )
        self._is_in_round = False

    def _read(self, count: int) -> list[Any]:
        """The next `count` samples, or all that are left, in pieces."""
        pieces = []
        while count:
            if self._waiting is None:  # Copied, because a loader may refill one buffer.
                self._waiting = pytree.tree_map_only(Tensor, torch.clone, next(self._batches, None))
            if self._waiting is None:
                break
            available = _count_rows("A batch", self._waiting)
            taken = min(count, available)
            if taken:
                pieces.append(_rows(self._waiting, slice(taken)))
            self._waiting = _rows(self._waiting, slice(taken, None)) if taken < available else None
            count -= taken
        return pieces

    def _admit(self, batch: Any) -> None:
        z = self._start(batch)
        count = _count_rows("start(batch)", z, _count_rows("A batch", batch))
        entering = (z, batch, torch.zeros(count, dtype=torch.long, device=pytree.tree_leaves(z)[0].device))
        staying = [(self._z, self._batch, self.age)] if len(self.age) else []
        self._z, self._batch, self.age = _joined(*staying, entering)


def _rows(tree: Any, rows: slice) -> Any:
    return pytree.tree_map(lambda part: part[rows], tree)


def _joined(*trees: Any) -> Any:
    def join(*parts: Tensor) -> Tensor:
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(
                "The samples of a StatePool share a batch, so each tensor must keep its shape after the "
                f"first axis; got {[tuple(part.shape) for part in parts]}. Pad them to one size."
            )
        return torch.cat(parts)

    return pytree.tree_map(join, *trees)


def _count_rows(name: str, tree: Any, expected: int | None = None) -> int:
    parts = pytree.tree_leaves(tree)
    found = [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
    counts = {len(part) if isinstance(part, Tensor) and part.ndim else -1 for part in parts}
    if len(counts) != 1 or -1 in counts or (expected is not None and counts != {expected}):
        rows = "the same number of" if expected is None else expected
        raise ValueError(f"{name} must hold only tensors, each with {rows} rows, one a sample; got {found}.")
    return counts.pop()
