"""The floor of a step: the time that it spends in the map."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
from measure import clock, timed
from torch.utils import _pytree as pytree

from silva_networks.solvers import solve as engine
from silva_networks.solvers.products import Chain


def profile(step, milliseconds):
    """The work of a step that takes this long, and its floor: the time in the map's evaluations, its
    Jacobian products and its weights' gradients. Nothing, if the step does not use the solver."""
    watch, repeats = _Stopwatch(), max(1, min(5, int(100 / milliseconds)))
    with watch.installed():
        total = sum(timed(step)[0] for _ in range(repeats))
    share = watch.transition / total
    return {"work": watch.work // repeats, "floor_ms": share * milliseconds} if watch.work else {}


class _Stopwatch:
    def __init__(self):
        self.transition = self._mark = 0.0
        self._inside, self.work = False, 0

    @contextmanager
    def installed(self):
        solve = engine._solve
        with (
            patch.object(engine, "_solve", lambda problem, config: solve(self._problem(problem), config)),
            patch.object(Chain, "affine", self._timed(Chain.affine)),
        ):
            yield

    def _problem(self, problem):
        def iteration():
            built = problem.iteration()
            return replace(built, step=self._timed(built.step), to_state=self._timed(built.to_state, 0))

        return replace(
            problem,
            map=self._timed(problem.map),
            linear=self._timed(problem.linear),
            iteration=problem.iteration and iteration,
            adjoint=problem.adjoint and (lambda *args: self._problem(problem.adjoint(*args))),
        )

    def _timed(self, function, work=1):
        def watched(*args):
            if self._inside:
                return function(*args)
            self._inside, since, start = True, torch.autograd._get_sequence_nr(), clock()
            image = function(*args)
            self._inside, self.transition = False, self.transition + clock() - start
            self.work += work
            self._time_backward(image, since)
            return image

        return function and watched

    def _time_backward(self, image, since):
        """Autograd runs the nodes of one call together, the newest first."""
        nodes, pending = set(), [part.grad_fn for part in pytree.tree_leaves(image)]
        while pending:
            node = pending.pop()
            if node and node not in nodes and node.next_functions and node._sequence_nr() >= since:
                nodes.add(node)
                node.register_hook(self._lap)
                pending += [child for child, _ in node.next_functions]
        if nodes:
            max(nodes, key=lambda node: node._sequence_nr()).register_prehook(self._start)

    def _start(self, *_):
        self.work += not self._inside
        self._mark = clock()

    def _lap(self, *_):
        if not self._inside:
            self.transition += clock() - self._mark
        self._mark = clock()
