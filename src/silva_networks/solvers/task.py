"""A problem made ready to solve: its state packed, its map held still, and its assumptions checked."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._torch.modes import autocast_dtype, is_in_backward, is_transformed, unwrapped
from .._torch.saving import unhooked
from .._torch.side_effects import Freezer
from .._torch.transforms import Transforms
from .compiling import CompiledMap, with_compiled_iteration
from .config import SolverConfig
from .halting import HALTING_REMEDIES
from .loop import Outcome, iterate
from .problem import Iteration, Map, Problem
from .products import Product
from .recorder import active_recorders
from .result import NON_FINITE, UNREPEATABLE, SolveRecord, SolverResult, report_failure
from .rounding import usual_noise
from .state import Layout, State
from .stopping import StoppingCriteria
from .system import System


class Task:
    """One call of `solve`.

    Attributes:
        problem: After `inspect`, its map is the same function at every call.
        autocast: The dtype of the autocast under which the map runs, if any.
        compiled: Under `compile=True`, what `problem.compiled` wraps.
        freezer: Holds a user's map still. A trusted map has none.
        transforms: The `torch.func` transforms around the solve, if any.
        uses_autograd: Whether the map's first value had a gradient.
        given_start: The start as the caller gave it, with its graph.
        warm_start: The problem's, if this solve can use it.
    """

    remedies: dict[int, str] | None = None  # For `report_failure`.

    def __init__(self, problem: Problem, config: SolverConfig) -> None:
        # `config` can lower `batch_dims`, but not raise it.
        limit = config.anderson_batch_dims
        if limit == 0 or torch.compiler.is_exporting():
            problem = replace(problem, sample_index=None)
        if limit is not None and limit < problem.batch_dims:
            problem = replace(problem, batch_dims=limit)
        self.compiled: CompiledMap | None = None
        if config.compile and not is_transformed():
            self.compiled = CompiledMap(problem.map, warns=not problem.trusted)
            problem = replace(with_compiled_iteration(problem), compiled=self.compiled)
        self._linearize: Map | None = self.compiled.linearize if self.compiled else None
        self.problem = problem
        self.config = config
        if problem.halt:
            self.remedies = HALTING_REMEDIES
        self.given_start = problem.start
        self.warm_start = problem.warm_start if _can_start_warm(problem, config) else None
        self.layout = self._layout_of(problem.start)
        self.freezer: Freezer | None = None
        self.transforms: Transforms | None = None
        self.autocast = autocast_dtype(self.layout.device)
        self._first_steps: list[tuple[Tensor, Tensor]] = []
        self.uses_autograd = True
        self._calls = 0
        self._repeats = True
        self._solved: Task | None = None  # Under transforms, the task on ordinary rows.
        if self.autocast:  # Fast paths assume one dtype, so only the map itself can run under autocast.
            self._wrap(self._under_autocast)
            self.problem = replace(self.problem, iteration=None, adjoint=None, linear=None)

    @property
    def criteria(self) -> StoppingCriteria:
        config = self.config
        return StoppingCriteria(config.tol, config.stop_mode == "relative", config.max_iter, self.layout.eps)

    @property
    def eps(self) -> float:
        """The precision in which the map computes, as far as dtypes tell."""
        return max(self.layout.eps, torch.finfo(self.autocast).eps if self.autocast else 0)

    @property
    def function(self) -> Product:
        """The map on packed states."""
        return self.layout.on_rows(self.problem.map, self.problem.args)

    @property
    def differentiates(self) -> bool:
        return self.transforms.differentiates if self.transforms else torch.is_grad_enabled()

    @property
    def repeats_plainly(self) -> bool:
        """Whether `inspect` saw no value change, between calls or with autograd."""
        return self._repeats and not (self.freezer and self.freezer.needs_autograd)

    def inspect(self, tracks_steps: bool = False, verifies: bool = True) -> None:
        """Calls a user's map to learn its side effects and its precision.

        Args:
            tracks_steps: Autograd will follow the steps from the start.
            verifies: Also checks that the map gives one value at one state, for one more call.
        """
        if not tracks_steps and any(part.requires_grad for part in self.layout.parts(self.problem.start)):
            detached = [part.detach() for part in self.layout.parts(self.problem.start)]
            self.problem = replace(self.problem, start=self.layout.join(detached))
        transformed = is_transformed()
        if self.problem.trusted and not transformed:
            return
        with nullcontext() if tracks_steps else unhooked():
            self.freezer = freezer = Freezer(self.problem, self.layout)
            output = freezer.first_output()
        self._adopt_precision(output)
        self.uses_autograd = any(part.requires_grad for part in self.layout.parts(output))
        start = self.layout.pack(self.problem.start)
        first = self.layout.pack(output)
        self._first_steps = [(start, first if tracks_steps else first.detach())]
        self._calls = 1
        if transformed:
            self.transforms = Transforms(first + start)
        elif self.problem.halt or (self.warm_start and not verifies):
            freezer.reuses_output = True  # Copying costs less than the calls that would show a need to.
            self._first_steps = [(start, self._first_steps[0][1].clone())]
        elif verifies and not self._compiler_vouches(freezer):
            with unhooked():
                self._verify(freezer, output, tracks_steps)
        self._wrap(freezer.wrap)
        if freezer.is_heavy and self.problem.cost != "expensive":
            self.problem = replace(self.problem, cost="moderate")

    def compiled_pullback(self, z: Tensor) -> Product | None:
        """v ↦ Jᵀv at the packed state `z`, under `compile=True`."""
        layout = self.layout
        if (
            not (self._linearize and self.compiled and self.compiled.has_adjoint)
            or layout.infinite is not None
        ):
            return None
        found: list[Any] = []
        with torch.no_grad(), self.freezer.preserving() if self.freezer else nullcontext():
            self._linearize(layout.unpack(z), found.append, *self.problem.args)
        if not found:
            return None
        return lambda v: layout.pack(layout.join(found[0](layout.parts(layout.unpack(v)))))

    def first_step(self) -> Tensor | None:
        """The map's packed value at the start, if `inspect` computed it."""
        return self._first_steps[0][1] if self._first_steps else None

    def iterate(self, solver: str, can_shrink: bool = True, records: bool | None = None) -> Outcome:
        """Runs the loop. See `System` for `records`. Under transforms the outcome is on ordinary rows."""
        keep_at = self.config.kept_steps
        if self.transforms:
            self._solved = lowered = copy.copy(self)
            lowered.problem = problem = self._lowered(self.transforms)
            with self.transforms.beneath():
                lowered.layout = self.layout.with_rows(len(problem.start))
                system = System(problem, lowered.layout, problem.iteration and problem.iteration())
                return iterate(system, solver, self.config, self.criteria, keep_at)
        can_shrink = can_shrink and not keep_at and not (self.freezer and self.freezer.has_effects)
        outcome = iterate(self._system(can_shrink, records), solver, self.config, self.criteria, keep_at)
        may_pin = not (self.problem.halt or self.problem.amplification)
        if NON_FINITE in outcome.record._codes and may_pin and self.pin_infinities():
            outcome = iterate(self._system(False, records), solver, self.config, self.criteria, keep_at)
        self._mark_unrepeatable(outcome.record)
        return outcome

    def pin_infinities(self) -> bool:
        """Restates the problem without the entries that stay infinite, as padding in the log domain does.

        Infinities may also be just a start, as for shortest paths, so plain steps run until they have
        stopped changing. Returns whether the start or the first step had any.
        """
        if self.problem.trusted:
            return False
        function = self.function
        start = self.layout.pack(self.problem.start)
        with torch.no_grad():
            z = function(start)
            if not (start.isinf() | z.isneginf()).any():
                return False
            previous = start
            for _ in range(z.shape[1] + 1):
                if torch.equal(previous.isinf(), z.isinf()):
                    break
                previous = z
                z = function(z)
        self.problem = replace(
            self.problem, start=self.layout.unpack(z), iteration=None, adjoint=None, linear=None
        )
        self._first_steps = []
        if (pinned := z.isneginf() | (z.isinf() & start.isinf())).any():
            self.layout.pin(torch.where(pinned, z, 0))
        return True

    def lifted(self, rows: Tensor) -> Tensor:
        """An outcome's rows as the packed state that the caller's transforms see."""
        return self.transforms.lift(rows).clone() if self.transforms else rows

    def report(self, record: SolveRecord, z: State) -> SolverResult:
        """Tells the recorders of the forward solve, and raises or warns if it failed."""
        result = SolverResult(**vars(record), z=z)
        for recorder in active_recorders():
            recorder._note_forward(self._solved or self, result)
        report_failure(result, "forward", self.config.on_failure, self.remedies)
        return result

    def _mark_unrepeatable(self, record: SolveRecord) -> None:
        if not self._repeats:
            record._codes[record._codes != NON_FINITE] = UNREPEATABLE

    def _layout_of(self, state: State) -> Layout:
        index = self.problem.sample_index
        index = unwrapped(index) if isinstance(index, Tensor) else index
        return Layout(state, self.problem.batch_dims, index, opaque=not self.problem.trusted)

    def _wrap(self, wrap: Any) -> None:
        """Wraps every function of the problem that may call the user's modules."""
        problem = self.problem

        def iteration() -> Iteration:
            assert problem.iteration is not None
            given = problem.iteration()
            return replace(
                given,
                step=wrap(given.step),
                to_state=given.to_state and wrap(given.to_state),
                compiled=given.compiled and wrap(given.compiled),
            )

        self._linearize = self._linearize and wrap(self._linearize)
        self.problem = replace(
            problem,
            map=wrap(problem.map),
            aux=problem.aux and wrap(problem.aux),
            compiled=problem.compiled and wrap(problem.compiled),
            iteration=problem.iteration and iteration,
        )

    def _under_autocast(self, function: Map) -> Map:
        device = self.layout.device.type
        dtype = self.autocast

        def in_autocast(state: State, *args: Any) -> State:
            # A cached cast made without autograd would cut the weights off from their gradients.
            with torch.autocast(device, dtype, cache_enabled=False):
                return function(state, *args)

        vars(in_autocast)["target"] = getattr(function, "target", function)
        return in_autocast

    def _adopt_precision(self, output: State) -> None:
        """The state takes on the map's dtype where that is the wider one."""
        self.layout.check_output(self.problem.start, output)
        given = self.layout.parts(self.problem.start)
        dtypes = [part.dtype for part in self.layout.parts(output)]
        if dtypes == [part.dtype for part in given]:
            return
        pairs = list(zip(given, dtypes, strict=True))
        widened = [part.to(torch.promote_types(part.dtype, dtype)) for part, dtype in pairs]
        self.problem = replace(self.problem, start=self.layout.join(widened))
        self.layout = self._layout_of(self.problem.start)
        if all(dtype.is_floating_point or dtype.is_complex for dtype in dtypes):
            self.layout.set_precision(dtypes)

    @property
    def _steps_plainly(self) -> bool:
        """Whether the solver's first step is to the map's value."""
        config = self.config
        return config.solver in ("auto", "picard") and config.alpha == 1 and config.max_iter != 0

    def _compiler_vouches(self, freezer: Freezer) -> bool:
        """A map that compiles, with autograd as the caller has it, and writes to nothing, repeats itself."""
        if (
            not self.compiled
            or self.compiled.has_adjoint != torch.is_grad_enabled()
            or not self._steps_plainly
        ):
            return False
        assert self.problem.compiled is not None
        start, first = self._first_steps[0]
        first = first.clone()  # The next call may overwrite it.
        self._first_steps = [(start, first)]
        with torch.no_grad():
            output = freezer.wrap(self.problem.compiled)(
                self.layout.unpack(first.clone()), *self.problem.args
            )
        self._calls += 1
        if self.compiled.is_pure:
            self._first_steps.append((first, self.layout.pack(output)))
        return self.compiled.is_pure

    def _verify(self, freezer: Freezer, first_output: State, tracks_steps: bool) -> None:
        """Calls the map twice at one state: without autograd, as the steps do, and as the caller has it.

        A start of zeros would hide many differences, so the state is the first step, where the solver
        goes there anyway.
        """
        layout = self.layout
        start, first = self._first_steps[0]
        first = first.clone()  # The next call may overwrite it.
        point = first if self._steps_plainly else start
        state = layout.unpack(point.detach())
        with torch.no_grad():
            output = freezer.observe(state)
            value = layout.pack(output).clone()
        repeat = freezer.wrap(self.problem.map)
        again = repeat(state, *self.problem.args)
        self._calls += 2
        earlier = {part.data_ptr() for part in (*layout.parts(first_output), *layout.parts(output))}
        freezer.reuses_output = any(
            part.numel() and part.data_ptr() in earlier for part in layout.parts(again)
        )
        packed = layout.pack(again).detach()
        if self._differ(value, packed):
            # A third call tells a map that autograd changes from one that changes by itself.
            gap = (packed - value).nan_to_num(0.0).norm()
            value = packed.clone()
            third = layout.pack(repeat(state, *self.problem.args)).detach()
            self._repeats = bool((third - value).nan_to_num(0.0).norm() <= 0.01 * gap)
            self._calls += 1
            freezer.needs_autograd = self._repeats and torch.is_grad_enabled()
        self._first_steps = [(start, first)]
        if self._steps_plainly and not tracks_steps:
            self._first_steps.append((first, value))

    def _differ(self, left: Tensor, right: Tensor) -> bool:
        if torch.equal(left, right) or left.numel() == 0:
            return False
        # On a GPU, sums run in any order, and TF32 magnifies their last digits.
        limit = max(self.criteria.tolerance, usual_noise(self.eps), 0 if left.is_cpu else 2.0**-9)
        return bool(((left - right).norm(dim=1) > limit * left.norm(dim=1)).any())

    def _system(self, can_shrink: bool, records: bool | None) -> System:
        problem = self.problem
        system = System(problem, self.layout, problem.iteration and problem.iteration(), can_shrink)
        system.records = records
        system.evaluations = self._calls
        if self._first_steps and system.iteration is None:
            system.start = self._first_steps[0][0]
            system.recent.extend(self._first_steps)
        self._first_steps = []
        self._calls = 0
        return system

    def _lowered(self, transforms: Transforms) -> Problem:
        """The problem on ordinary rows."""
        problem = self.problem

        def lowered(function: Any, args: tuple[Any, ...]) -> Any:
            return function and transforms.lowered(self.layout.on_rows(function, args))

        with transforms.undifferentiated():
            iteration = None
            if problem.iteration:
                given = problem.iteration()
                iteration = replace(
                    given,
                    step=lowered(given.step, given.args),
                    start=transforms.lower(self.layout.pack(given.start)),
                    args=(),
                    to_state=lowered(given.to_state, given.args),
                )
            return replace(
                problem,
                map=lowered(problem.map, problem.args),
                start=transforms.lower(self.layout.pack(problem.start)),
                args=(),
                batch_dims=1,
                sample_index=None,
                iteration=(lambda: iteration) if iteration else None,
                adjoint=None,
                linear=lowered(problem.linear, problem.args),
            )


def _can_start_warm(problem: Problem, config: SolverConfig) -> bool:
    """Not if the steps matter, or if the call is not the next of a sequence: a transform's, or a
    checkpoint's repeat of an earlier one."""
    if problem.warm_start is None:
        return False
    needs_own_steps = problem.halt or config.follows_steps or config.kept_steps or config.max_iter == 0
    return not (needs_own_steps or is_transformed() or is_in_backward())
