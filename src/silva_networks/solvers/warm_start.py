"""Starts each of a sequence of nearby solves where the earlier solutions were heading.

What is extrapolated is the way from the caller's start to the solution, so that a sum which the map
conserves still comes from that start. The guess is only a start: the usual test decides when to stop.
"""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .checks import check_counts, suggests_keywords
from .result import ConvergenceWarning
from .rounding import usual_noise
from .system import REFUSALS

if TYPE_CHECKING:
    from .loop import Outcome
    from .stopping import StoppingCriteria

_AUDIT_PERIOD = 64
_BACKWARD_SOLVES = 4  # Enough for a second derivative. A Jacobian's many rows would each need a history.


class WarmStart:
    """Remembers the solutions of one sequence of nearby solves, and starts the next from an extrapolation.

    Pass the same object as `warm_start` at each step of a simulation, frame of a video or point of a sweep.
    The backward solves are extrapolated too. Each row keeps its own fit, so a row must stay the same sample.

    Only the cost changes: a solve stops at the same tolerance, and one that fails is repeated from `z0`. A
    map with several fixed points is the exception, since the start then picks one. So the 1st, 2nd, 4th, …
    and every 64th warm solve are repeated from `z0` too, and if the answers differ, it warns and turns off.

    Args:
        history: The solutions to keep, of the forward solve and of each backward one. 1 reuses the latest.

    Raises:
        ValueError: `history` is not a positive integer.

    Examples:
        >>> warm_start = WarmStart()
        >>> for x in torch.linspace(0, 0.1, 20):
        ...     result = solve_equilibrium(lambda z: (z + x).cos(), torch.zeros(()), warm_start=warm_start)
        >>> cold = solve_equilibrium(lambda z: (z + x).cos(), torch.zeros(()))
        >>> torch.allclose(result.z, cold.z), result.evaluations < cold.evaluations / 2
        (True, True)
    """

    @suggests_keywords
    def __init__(self, history: int = 12) -> None:
        check_counts(history=history)
        self.history = history
        self.reset()

    def reset(self) -> None:
        """Forgets everything, for a new sequence. A change of the state's shape does so by itself."""
        self._verified_with: bool | None = None  # Whether autograd was on when the map passed its checks.
        self._forward = Series(self.history)
        self._backward = [Series(self.history) for _ in range(_BACKWARD_SOLVES)]


class Series:
    """The solutions of one solve of each call: the forward solve, or the n-th backward one."""

    def __init__(self, history: int) -> None:
        self._ways: deque[Tensor] = deque(maxlen=history)
        self._amplification = 1.0
        self._warm_solves = 0
        self._is_ambiguous = False

    def solve(
        self,
        run: Callable[[Tensor, float | None], Outcome],
        start: Tensor,
        criteria: StoppingCriteria,
        scale: Tensor | float = 1.0,
    ) -> Outcome:
        """Solves from a guess if there is one, and from `start` if that fails or is to be audited.

        Args:
            run: Solves from a packed state, with `Problem.amplification`.
            scale: What the rows were divided by, which may differ from one solve to the next.
        """
        outcome = warm = self._solve_warm(run, start, scale)
        count = self._warm_solves
        is_audited = count.bit_count() == 1 or count % _AUDIT_PERIOD == 0
        if outcome is None or not outcome.record.converged or is_audited:
            outcome = run(start, None)
            if warm is not None:
                outcome.record.evaluations += warm.record.evaluations
                self._compare(warm, outcome, start, criteria)
        self._remember(outcome, start, scale)
        return outcome

    def _remember(self, outcome: Outcome, start: Tensor, scale: Tensor | float) -> None:
        # The packing changes where entries stay infinite, or the map makes a real start complex.
        is_packed_alike = outcome.system.layout.infinite is None and outcome.z.shape == start.shape
        way = (outcome.z - start) * scale if is_packed_alike and outcome.record.converged else None
        if way is not None and way.isfinite().all():
            self._ways.append(way)
            self._amplification = outcome.amplification
        else:
            self._ways.clear()

    def _solve_warm(
        self, run: Callable[[Tensor, float | None], Outcome], start: Tensor, scale: Tensor | float
    ) -> Outcome | None:
        if self._ways and (self._ways[-1].shape, self._ways[-1].device) != (start.shape, start.device):
            self._ways.clear()
            self._warm_solves = 0
        if self._is_ambiguous or not self._ways or start.numel() == 0:
            return None
        self._warm_solves += 1
        guess = start + extrapolate(torch.stack(tuple(self._ways), 1)) / scale
        try:
            return run(guess.to(start.dtype), self._amplification)
        except REFUSALS:  # The guess is outside the map's domain. Any other error comes again from `start`.
            return None

    def _compare(self, warm: Outcome, cold: Outcome, start: Tensor, criteria: StoppingCriteria) -> None:
        if not (warm.record.converged and cold.record.converged):
            return
        size = torch.maximum(cold.z.norm(dim=1), start.norm(dim=1)) if criteria.relative else 1.0
        limit = max(criteria.tolerance**0.5, 4 * criteria.tolerance, usual_noise(criteria.eps))
        if ((warm.z - cold.z).norm(dim=1) > limit * size).any():
            self._is_ambiguous = True
            message = (
                "A warm start led to another solution than z0 does, so the map has several, and this "
                f"WarmStart is now off. This solve is from z0, but up to {_AUDIT_PERIOD - 1} before it may "
                "have followed another branch. Leave out warm_start for this map."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)


def extrapolate(states: Tensor) -> Tensor:
    """The state that follows `states`, which are shaped (rows, time, size).

    Each row's next move is a mix of its latest ones, with the weights that would best have predicted the
    moves before. Unlike a polynomial, that follows oscillations, and does not amplify the solves' errors.
    """
    moves = states.diff(dim=1)
    order = 2 * moves.shape[1] // 3
    if order == 0:
        return states[:, -1]
    precise = moves.cpu().double() if moves.is_mps else moves.double()
    gram = precise @ precise.mT
    # The sum of the Gram matrices of all runs of `order` moves and the one that followed.
    runs = gram.unfold(1, order + 1, 1).unfold(2, order + 1, 1).diagonal(0, 1, 2).sum(-1)
    matrix = runs[:, :-1, :-1]
    matrix.diagonal(0, 1, 2).mul_(1 + 1e-13).add_(1e-300)
    weights = torch.linalg.solve_ex(matrix, runs[:, :-1, -1:])[0].to(moves.dtype).to(moves.device)
    move = (weights * moves[:, -order:]).sum(1)
    # A fit to unrelated solutions may be wild.
    is_plausible = move.norm(dim=1) <= 3 * moves.norm(dim=2).amax(1)
    return states[:, -1] + torch.where(is_plausible[:, None], move, 0)
