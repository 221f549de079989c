"""The multiscale equation with a preconditioner: after each step, one that skips the blocks' updates.

Those updates are most of a step's cost. But much of its Jacobian is in the skip connections and the
fusion, so a step with the updates held as they were does nearly as much as a full one.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...operators.channels import channels_last
from ...solvers.problem import Iteration, Problem
from .layers import MultiscaleTransition, ResidualBlock

Fields = tuple[Tensor, ...]

LEAST_EXPANSION = 3  # Narrower updates cost too little to be worth skipping.


class _Lagging:
    def __init__(self, transition: MultiscaleTransition) -> None:
        self._transition = transition
        self._updates: dict[ResidualBlock, Tensor] = {}
        self._holding = False

    def map(self, states: Fields, injections: Fields) -> Fields:
        z, x = ([part.movedim(-1, 1) for part in parts] for parts in (states, injections))
        return tuple(image.movedim(1, -1) for image in self._transition(z, x, self._update))

    def refine(self, _states: Fields, image: Fields, injections: Fields) -> Fields:
        with self._held():
            return self.map(image, injections)

    def adjoint(self, backward: Problem, _image: Fields) -> Problem:
        def refine(v: Fields, image: Fields) -> Fields:
            assert backward.linear is not None
            with self._held():
                change = backward.linear(tuple(map(torch.sub, image, v)))
            return tuple(map(torch.add, image, change))

        return replace(
            backward, iteration=partial(Iteration, refine, backward.start, refines=True, tentative=True)
        )

    @contextmanager
    def _held(self) -> Iterator[None]:
        self._holding = True
        try:
            yield
        finally:
            self._holding = False

    def _update(self, block: ResidualBlock, z: Tensor, injection: Tensor | None) -> Tensor:
        if self._holding:
            return self._updates[block]
        update = block.update(z, injection)
        self._updates[block] = update.detach()
        if update.grad_fn is not None:  # While it is held, no gradient passes through it either.
            update.grad_fn.register_prehook(lambda grads: (None,) * len(grads) if self._holding else None)
        return update


def lagging_problem(transition: MultiscaleTransition, start: Fields, injections: Fields) -> Problem:
    """The problem with channels last."""
    lagging = _Lagging(transition)
    start, injections = (tuple(map(channels_last, parts)) for parts in (start, injections))
    args = (injections,)
    iteration = partial(Iteration, lagging.refine, start, args, refines=True, tentative=True)
    return Problem(lagging.map, start, args, 1, iteration, lagging.adjoint, trusted=True, cost="expensive")
