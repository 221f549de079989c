"""Runs a model once, and examines each solve that it makes."""

from __future__ import annotations

import math
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .. import solvers
from .._torch import pytree
from .._torch.graph import has_reentrant_checkpoint, leaves_of
from .._torch.modes import eagerly, ordinary_tensors, outside_inference
from .._torch.modules import after_every_forward
from .._torch.random_state import RandomState
from .._torch.saving import unhooked
from ..solvers.config import SolverConfig
from ..solvers.recorder import SolveRecorder
from ..solvers.result import ConvergenceError, SolverResult
from ..solvers.task import Task
from . import families
from .examine import Examination
from .findings import Diagnosis, EquilibriumDiagnosis, SolveDiagnosis
from .snapshot import Snapshot
from .spectrum import noise_like
from .verdicts import plain_verdicts


def diagnose(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Diagnosis:
    """Calls `model(*inputs, **keywords)` and examines each equilibrium that it solves, sample by sample.

    A failed solve is reported and never raised. Weights, buffers, gradients and the global random
    generators are left as they were. Each equilibrium costs one to three hundred Jacobian products, and
    memory linear in its state.

    If the output requires a gradient, the backward solves are those of its own backward pass, so pass a
    loss function to see what training sees. Otherwise each is tried on a random vector.

    Args:
        model: A module, or any function that calls modules or solvers such as `solve_equilibrium`.
        *inputs: Its arguments.
        **keywords: Its keyword arguments.

    Returns:
        The findings, which print as a summary, show as tables in a notebook, and `plot()`.

    Raises:
        TypeError: `model` cannot be called. An error of the model's own is raised too, unless it followed
            a failed solve.

    Examples:
        >>> layer = DEQLayer(lambda z, slope: slope * z + 1, SolverConfig("picard"), batch_dims=1)
        >>> diagnosis = diagnose(layer, torch.zeros(3, 4), torch.tensor([[0.5], [-1.0], [3.0]]))
        >>> diagnosis[0].forward.verdicts
        ('converged', 'cycled', 'diverged')
    """
    if not callable(model):
        raise TypeError(f"model must be a module or function; got {type(model).__name__}.")
    return watch(model, inputs, keywords, math.inf)


def watch(
    model: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any], limit: float
) -> Diagnosis:
    """`diagnose`, with no experiments on a state of more than `limit` numbers."""
    stopped_by = None
    with outside_inference(), Snapshot() as snapshot:
        inputs, keywords = ordinary_tensors((inputs, keywords))
        watcher = _Watcher(snapshot, [getattr(model, "__self__", model), *inputs, *keywords.values()], limit)
        try:
            output = model(*inputs, **keywords)
        except Exception as error:
            if not watcher.explains(error):
                raise
            stopped_by = f"{type(error).__name__}: {error}"
        else:
            stopped_by = watcher.differentiate(output)
    seen: Counter[str] = Counter()
    for finding in watcher.findings:
        name = finding.name
        seen[name] += 1
        finding.name = name if seen[name] == 1 else f"{name} ({seen[name]})"
    return Diagnosis(watcher.findings, stopped_by, watcher.finite_gradients)


@dataclass
class _Call:
    """A module call in progress. Findings from `first` on are its own or its children's."""

    module: nn.Module
    first: int
    random: RandomState | None


class _Watcher(SolveRecorder):
    """Listens, until `snapshot` is closed, to the solves and module calls of this thread.

    A solve inside another's map runs at each outer step. It is examined at the outer solution, and
    where it first fails.
    """

    def __init__(self, snapshot: Snapshot, given: list[Any], limit: float) -> None:
        super().__init__()
        self.findings: list[EquilibriumDiagnosis] = []
        self.finite_gradients = True
        self._examinations: list[Examination] = []
        self._snapshot = snapshot
        self._limit = limit
        self._thread = threading.get_ident()
        self._names: dict[nn.Module, str] = {}
        self._calls: list[_Call] = []
        self._failed: set[str] = set()
        self._raised_in: str | None = None
        # Solves that start inside this many others are examined; None while experiments run.
        self._depth: int | None = _solves_in_progress()
        self._outermost = self._depth + 1
        for value in given:
            if isinstance(value, nn.Module):
                self._meet(value)
        self._root = _root_name(given[0])
        for tensor in _tensors(given):
            snapshot.keep_generator(tensor.device)
        snapshot.enter_context(eagerly())  # Compiled code would skip the hooks.
        snapshot.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")
        snapshot.enter_context(self._alone())
        snapshot.enter_context(register_module_forward_pre_hook(self._enter))
        snapshot.enter_context(after_every_forward(self._leave))

    def explains(self, error: Exception) -> bool:
        """Whether `error` is a failed solve, or may have followed from one."""
        if isinstance(error, ConvergenceError) and not self._failed:  # From a family's own steps.
            record = error.result
            forward = SolveDiagnosis.of(record, plain_verdicts(record, math.inf), None, 0)
            self.findings.append(EquilibriumDiagnosis(self._raised_in or self._owner(), forward))
            return True
        return bool(self._failed)

    def differentiate(self, output: Any) -> str | None:
        """Runs the backward pass, with no `.grad` written. Returns its error, if it has one."""
        outputs = [tensor for tensor in _tensors(output) if tensor.grad_fn is not None]
        cotangents = [noise_like(part) if part.ndim else torch.ones_like(part) for part in outputs]
        try:
            with self._listening(None):
                if leaves := _leaves(outputs):
                    found = torch.autograd.grad(outputs, leaves, cotangents, True, allow_unused=True)
                    self.finite_gradients = all((0 * g).sum().isfinite() for g in found if g is not None)
        except RuntimeError as error:
            return f"{type(error).__name__} in the backward pass: {error}"
        finally:
            for examination in self._examinations:
                examination.adopt_real_backward()
        return None

    def _adjust(self, config: SolverConfig) -> SolverConfig:
        if config.train_tol is not None:  # The preset is examined as it solves in `eval()`.
            config = replace(config.bounded(), train_tol=None)
        return replace(config, on_failure="ignore")

    def _note_forward(self, task: Task, result: SolverResult) -> None:
        if self._depth is None:
            return
        name = self._owner()
        depth = _solves_in_progress()
        on_the_way = depth > self._depth + 1  # To an outer solution.
        if (on_the_way and not result._failures.size) or (depth > self._outermost and name in self._failed):
            return
        examination = Examination(name, task, result)
        place = len(self.findings)
        if result._failures.size:
            self._failed.add(name)
        with self._listening(depth):
            examination.visit_solution()
        # Activation checkpointing would count what the experiments save as the model's.
        with self._listening(None), unhooked():
            examination.run(self._limit)
        self.findings.insert(place, examination.finding)
        self._examinations.append(examination)

    @contextmanager
    def _listening(self, depth: int | None) -> Iterator[None]:
        before = self._depth
        self._depth = depth
        try:
            yield
        finally:
            self._depth = before

    def _meet(self, root: nn.Module) -> None:
        for path, module in root.named_modules():
            if module not in self._names:
                self._names[module] = path or type(module).__name__
                self._snapshot.keep(module)

    def _owner(self) -> str:
        return self._names[self._calls[-1].module] if self._calls else self._root

    def _enter(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self._depth is None or threading.get_ident() != self._thread:
            return
        if module not in self._names:
            self._meet(module)
        random = None
        if families.has_own_findings(module) and _solves_in_progress() == self._depth:
            random = RandomState(next((tensor.device for tensor in _tensors(inputs)), torch.device("cpu")))
        self._calls.append(_Call(module, len(self.findings), random))

    def _leave(self, module: nn.Module, inputs: tuple[Any, ...], *rest: Any) -> None:
        if self._depth is None or threading.get_ident() != self._thread:
            return
        call = self._calls.pop()
        if rest[-1] is None:  # It raised.
            self._raised_in = self._raised_in or self._names[module]
        elif call.random is not None:
            self._ask_family(call, inputs, *rest)

    def _ask_family(self, call: _Call, inputs: Any, keywords: dict[str, Any], result: Any) -> None:
        module = call.module
        name = self._names[module]
        own = [finding for finding in self.findings[call.first :] if finding.name == name]
        if own and not families.is_certified(module):
            return
        with self._listening(None), torch.no_grad():
            if call.random and not is_dataclass(result):  # The same call once more, for its full result.
                call.random.rewind()
                result = module.forward(*inputs, **{**keywords, "return_result": True})
            if not families.is_certified(module):
                self.findings.append(families.path_diagnosis(name, module, result))
            for finding in own:
                finding.certificate = families.certificate(module, result)


def _root_name(model: object) -> str:
    """For a solve that no module made."""
    if isinstance(model, nn.Module):
        return type(model).__name__
    is_solver = getattr(model, "__module__", "").startswith(solvers.__name__)
    return getattr(model, "__name__", "") if is_solver else "solve_equilibrium"


def _solves_in_progress() -> int:
    """Each entry point of the engine keeps its `task` in a local variable, even while the finished solve
    evaluates its map for the gradient. Reading the stack here costs ordinary solves nothing."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    in_engine = (frame for frame in frames if frame.f_globals.get("__package__") == solvers.__name__)
    return len({id(task) for frame in in_engine if isinstance(task := frame.f_locals.get("task"), Task)})


def _tensors(value: Any) -> Iterator[Tensor]:
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _tensors(getattr(leaf, "__dict__", {}))


def _leaves(outputs: list[Tensor]) -> list[Tensor]:
    """The tensors that a backward pass from `outputs` would give a gradient."""
    if any(map(has_reentrant_checkpoint, outputs)):
        return []
    return list({id(leaf): leaf for output in outputs for leaf in leaves_of(output)}.values())
