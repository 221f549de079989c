"""The floor of a step: the time that it spends in the map."""

from dataclasses import replace
from unittest.mock import patch

import torch
from measure import clock, timed

from silva_networks._torch import pytree
from silva_networks.solvers import solve as engine
from silva_networks.solvers.task import Task


def profile(step, milliseconds):
    """The work of a step that takes this long, and its floor: the time in the map's evaluations, its
    Jacobian products and its weights' gradients. Nothing, if the step solves for no fixed point."""
    watch = _Stopwatch()
    repeats = max(1, min(5, int(100 / milliseconds)))
    with patch.object(engine, "Task", lambda problem, config: Task(watch.timing(problem), config)):
        total = sum(timed(step)[0] for _ in range(repeats))
    share = watch.seconds / total
    return {"work": watch.work // repeats, "floor_ms": share * milliseconds} if watch.work else {}


class _Stopwatch:
    def __init__(self):
        self.seconds = 0.0
        self.work = 0
        self._mark = 0.0
        self._inside = False

    def timing(self, problem):
        """The same problem, with each of its functions timed."""

        def iteration():
            built = problem.iteration()
            return replace(built, step=self._timed(built.step), to_state=self._timed(built.to_state, 0))

        return replace(
            problem,
            map=self._timed(problem.map),
            linear=self._timed(problem.linear),
            iteration=problem.iteration and iteration,
            adjoint=problem.adjoint and (lambda *args: self.timing(problem.adjoint(*args))),
        )

    def _timed(self, function, work=1):
        if function is None:
            return None

        def watched(*args):
            if self._inside:
                return function(*args)
            self._inside = True
            first_node = torch.autograd._get_sequence_nr()
            start = clock()
            try:
                output = function(*args)
            finally:  # The solver tries a map on part of the batch, which it may refuse.
                self._inside = False
            self.seconds += clock() - start
            self.work += work
            self._time_backward(output, first_node)
            return output

        watched.target = getattr(function, "target", function)  # The solver looks at a user's module.
        return watched

    def _time_backward(self, output, first_node):
        """Autograd runs the nodes of one call together, the newest first."""
        nodes = set()
        pending = [part.grad_fn for part in pytree.tree_leaves(output)]
        while pending:
            node = pending.pop()
            if node and node not in nodes and node.next_functions and node._sequence_nr() >= first_node:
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
            self.seconds += clock() - self._mark
        self._mark = clock()
