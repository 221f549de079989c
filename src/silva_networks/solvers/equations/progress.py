"""What a search for a root, a minimum or a program's solution has found so far."""

from __future__ import annotations

from collections.abc import Generator

import torch
from torch import Tensor

from ..result import CONVERGED, MAX_ITER, SolveRecord

# A method is a generator. It judges its iterate, yields, and takes one step when it is resumed.
Steps = Generator[None, None, None]


class Progress:
    """Each sample's latest iterate and status, which the methods write and `run` turns into a record.

    Attributes:
        z: The iterates, (samples, size).
        errors: Each iterate's estimated relative error.
        codes: Each sample's status. It is MAX_ITER for as long as a method works on the sample.
        evaluations: Calls of the user's function.
        budget: The most steps, if they are limited.
    """

    def __init__(self, start: Tensor, budget: int | None) -> None:
        self.z = start.clone()
        self.errors = start.new_full((len(start),), torch.inf if start.numel() else 0)
        self.codes = torch.full_like(self.errors, MAX_ITER if start.numel() else CONVERGED, dtype=torch.long)
        self.evaluations = 0
        self._finished_at = torch.zeros_like(self.codes)
        self.budget = budget
        self._step = 0

    @property
    def is_last_step(self) -> bool:
        return self._step == self.budget

    @property
    def has_moved(self) -> bool:
        return self._step > 0

    def rows_with(self, code: int) -> Tensor:
        return (self.codes == code).nonzero()[:, 0]

    def note(self, rows: Tensor, z: Tensor, errors: Tensor) -> None:
        self.z[rows] = z
        self.errors[rows] = errors.to(self.errors.dtype)

    def finish(self, rows: Tensor | slice, code: int | Tensor = CONVERGED) -> None:
        self.codes[rows] = code
        self._finished_at[rows] = self._step

    def run(self, method: Steps, name: str) -> SolveRecord:
        """Takes `method`'s steps until it ends or the budget is spent."""
        history = []
        for _ in method if self.z.numel() else ():
            if self.is_last_step:
                break
            history.append(float(self.errors.max()))
            self._step += 1
        method.close()
        self._finished_at[self.codes == MAX_ITER] = self._step
        errors = self.errors.cpu().double().numpy()
        history.append(float(errors.max(initial=0.0)))
        codes = self.codes.cpu().numpy()
        steps = self._finished_at.cpu().numpy()
        checked_at = list(range(len(history)))
        return SolveRecord(name, self._step, self.evaluations, history, checked_at, codes, steps, errors)
