"""The implicit gradient: one correction for ordinary autograd, higher orders and `torch.func`.

At a solution, z ← z + M(f(z) − z), with M = (I − J)⁻¹ held constant, leaves the value alone and makes
one more order of derivatives exact each time it is repeated. Autograd reaches whatever f touched, so no
list of parameters is needed. A user's map is evaluated here, in the forward pass, because by the time
of backward its tensors or its context may have changed.
"""

from __future__ import annotations

import inspect
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._torch.graph import GradientRouter, leaves_of
from .._torch.modes import full_precision, is_batched
from .._torch.saving import Activations, is_saving_hooked
from .._torch.transforms import Transforms, over_legacy_vmap
from ..solvers.products import Evaluation, Product
from ..solvers.task import Task
from .inverse import Inverse
from .jacobian import Jacobian
from .null_space import UNUSED_AT_THE_SOLUTION, Path, refusal

# The solve whose map is being called again for a second derivative.
_CALLING_AGAIN: ContextVar[Inverse | None] = ContextVar("calling_again", default=None)


@dataclass(frozen=True)
class _Step:
    """What one `_Correction` multiplies by, and its place among the repetitions.

    Attributes:
        jacobian: By default it is that of the correction's own inputs, z and f(z).
        at_solution: f(z) equals z, so the value needs no solve.
        vmap_axes: One entry for each leading axis that a `vmap` added: true if the solution differs along
            it, and false if it only holds more right-hand sides.
        order: On the last repetition, the order to which the result is exact.
        activations: What the repetitions saved, if it is to pass through the caller's saved-tensor hooks.
        function: A trusted map. The repetitions that only higher derivatives need are left out, and
            are made by calling it during backward if one is asked for.
    """

    inverse: Inverse
    jacobian: Jacobian | None = None
    at_solution: bool = True
    transposed: bool = False
    vmap_axes: tuple[bool, ...] = ()
    order: int = 0
    activations: Activations | None = None
    function: Product | None = None


def attach_implicit(task: Task, z: Tensor, inverse: Inverse, known: Evaluation | None = None) -> Tensor:
    """The packed solution, with derivatives that are exact to `inverse.order` if the inverse is exact.
    `known` is an evaluation at `z` that autograd has recorded, if there is one."""
    if task.transforms:
        return _attach_in_transforms(task, task.transforms, z, inverse)
    function = task.function
    activations = Activations() if is_saving_hooked() else None
    step = _Step(inverse, order=inverse.order, activations=activations)
    holder = torch.empty(0)
    if task.compiled:
        vars(holder)["compiled"] = task.compiled_pullback(z)
    with activations or nullcontext():
        known = known or Evaluation.of(function, z, tracked=True)
        is_used = next(leaves_of(known.output, known.point), None) is not None
        if task.problem.trusted and activations is None:
            step = replace(step, function=function)
            return _Correction.apply(*known, holder, step) if is_used else z
        start = None if task.problem.trusted else task.layout.pack(task.given_start)
        has_tracked_start = start is not None and start.requires_grad
        if not known.point.requires_grad and (is_used or has_tracked_start):
            known = Evaluation.of(function, z, tracked=True)
        if has_tracked_start and inverse.is_singular(Jacobian(*known)):
            point = _following(z, start)
            known = Evaluation(point, function(point))
        elif not is_used:
            if start is not None and _depends_on_its_way(task, z, inverse):
                raise refusal(UNUSED_AT_THE_SOLUTION, z)
            return z
        known = _repeat(function, known, inverse)
    if task.freezer and start is not None:
        is_whole = task.layout.infinite is None or not start.isnan().any()
        # Copied, because a caller may write the solution into z0 for the next solve.
        first = start.detach().clone() if is_whole else start.detach().nan_to_num(0.0)
        vars(holder)["path"] = Path(function, first, task.config.alpha, task.freezer.preserving, is_whole)
    return _Correction.apply(*known, holder, step)


def _depends_on_its_way(task: Task, z: Tensor, inverse: Inverse) -> bool:
    """For a map that uses no tracked tensor at its solution: whether one from its first step matters."""
    return task.uses_autograd and inverse.is_singular(
        Jacobian(*Evaluation.of(task.function, z, tracked=True))
    )


def _following(z: Tensor, start: Any) -> Tensor:
    """Where solutions are not isolated, the one that is reached depends on the start. Corrections from
    this point pass the gradient on to the start, less the part that iterating forgets."""
    return z + (start - start.detach()).nan_to_num(0.0)


def _repeat(function: Product, evaluation: Evaluation, inverse: Inverse) -> Evaluation:
    """All corrections but the last, and the evaluation for that."""
    for _ in range(inverse.order - 1):
        point = _Correction.apply(*evaluation, None, _Step(inverse))
        evaluation = Evaluation(point, function(point))
    return evaluation


def _attach_in_transforms(task: Task, transforms: Transforms, rows: Tensor, inverse: Inverse) -> Tensor:
    """There is one repetition for each transform, and more for any ordinary autograd beneath them."""
    function = task.function
    with transforms.beneath():
        jacobian = Jacobian(*Evaluation.of(transforms.lowered(function), rows, tracked=True), batchable=True)
    order = inverse.order
    if inverse.is_exact:
        needed = transforms.forward + transforms.reverse + transforms.is_tracked
        order = max(needed, order if transforms.is_tracked or order > 2 else 0)
    if transforms.forward > order:
        _refuse_order()
    z = solution = transforms.lift(rows)
    if inverse.is_exact and not task.problem.trusted:
        z = _following(z, task.layout.pack(task.given_start))
    for _ in range(order):
        fz = function(z)
        z = _Correction.apply(z, fz, solution, _Step(inverse, jacobian))
    z = z + _OrderLimit.apply(fz, order - transforms.forward)
    if not (task.problem.trusted or task.problem.aux):
        function(z)  # What the map saves on the side then has the solution's derivatives.
    return z


class _Correction(Function):
    """a + M(b − a). It is linear, so its derivatives are corrections too, with M or its transpose.

    With a given Jacobian, `solution` serves only to show `vmap` along which of its axes M differs. Without
    one it may be an empty tensor that carries fields of the `Jacobian`, which go with the saved tensors.
    """

    @staticmethod
    def forward(a: Tensor, b: Tensor, solution: Tensor | None, step: _Step) -> Tensor:
        if step.at_solution:
            return a.clone()
        assert step.jacobian is not None
        # The axes that only hold more right-hand sides go first.
        extra = [axis for axis, differs in enumerate(step.vmap_axes) if not differs]
        front = list(range(len(extra)))
        rhs = (b if step.inverse.takes_residual else b - a).movedim(extra, front)
        stack = rhs.reshape(rhs.shape[: len(extra)].numel(), *step.jacobian.point.shape)
        solved = step.inverse.apply_to_each(step.jacobian, stack, step.transposed)
        return a + solved.view(rhs.shape).movedim(front, extra)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, solution, ctx.step = inputs
        if ctx.step.jacobian is None:
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(
                a, b, solution, *(ctx.step.activations.take() if ctx.step.activations else ())
            )
        else:
            ctx.save_for_backward(solution)
            ctx.save_for_forward(solution)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        step = ctx.step
        if step.jacobian is None:
            return *_pull_back_own(ctx, grad), None, None
        assert grad is not None
        # In a second derivative, what reaches the first one's adjoint cancels but for the residual of the
        # solve before, which is that of the earlier repetition's zero.
        inverse = step.inverse
        solution = ctx.saved_tensors[0]
        may_cancel = (
            solution is None
            and inverse.order == 2
            and not (inverse.takes_residual or torch.is_grad_enabled())
        )
        if may_cancel and step.order and inverse.is_leftover(grad):
            return grad, torch.zeros_like(grad), None, None
        v = _multiply(grad, solution, replace(step, transposed=not step.transposed))
        if may_cancel and step.at_solution:
            inverse.note_solution(v)
        return _direct_part(step, grad, v), v, None, None

    @staticmethod
    def jvp(ctx: Any, a: Tensor, b: Tensor, *_: object) -> Tensor:
        return _Correction.apply(a, b, ctx.saved_tensors[0], replace(ctx.step, at_solution=False))

    @staticmethod
    def vmap(info: Any, axes: Any, a: Tensor, b: Tensor, solution: Any, step: _Step) -> tuple[Tensor, int]:
        a, b = (
            value.expand(info.batch_size, *value.shape) if axis is None else value.movedim(axis, 0)
            for value, axis in zip((a, b), axes, strict=False)
        )
        differs = axes[2] is not None
        solution = solution.movedim(axes[2], 0) if differs else solution
        return _Correction.apply(a, b, solution, replace(step, vmap_axes=(differs, *step.vmap_axes))), 0


def _direct_part(step: _Step, grad: Tensor, v: Tensor) -> Tensor:
    """The gradient of a correction's first input, given that of its second, `v`."""
    return grad if step.inverse.takes_residual else grad - v


# `apply` looks this signature up at every call, which costs more than a small step unless it is stored.
_Correction.forward.__signature__ = inspect.signature(_Correction.forward)  # type: ignore[attr-defined]


def _multiply(rhs: Tensor, solution: Tensor | None, step: _Step, is_zero: bool = False) -> Tensor:
    """M·rhs or Mᵀ·rhs, as a correction from zero."""

    def multiply(values: Tensor, *axes: bool) -> Tensor:
        moved = replace(step, at_solution=is_zero, vmap_axes=(*axes, *step.vmap_axes))
        return _Correction.apply(torch.zeros_like(values), values, solution, moved)

    batched = over_legacy_vmap(lambda stack: multiply(stack, False), rhs)
    return multiply(rhs) if batched is None else batched


def _pull_back_own(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of z and f(z), for a correction that ordinary autograd recorded."""
    step = ctx.step
    inverse = step.inverse
    if grad is not None and _CALLING_AGAIN.get() not in (None, inverse):
        # A later solve's router sends only zeros here. To solve for them would double the work at each
        # solve of a chain that shares a weight.
        return None, torch.zeros_like(grad)
    recording = torch.is_grad_enabled()
    # What reaches an earlier repetition is usually only what the last one's solve left over.
    is_leftover = grad is not None and not step.order and inverse.is_leftover(grad)
    # A tensor that the map saved on the side has one repetition fewer, and so one order less.
    is_side_gradient = (
        not (step.order or is_leftover or step.inverse.takes_residual)
        and inverse.backward_passes <= 1
        and inverse.is_exact
    )
    inverse.has_higher_order |= recording
    if not step.order and (grad is None or (is_leftover and not inverse.has_higher_order)):
        return grad, None
    if not (step.order or inverse.has_higher_order or grad is None or is_batched(grad) or grad.any()):
        return grad, None  # The null space's tests send zeros here. A solve would replace the last record.
    point, output, holder, *saved = ctx.saved_tensors
    if saved:
        step.activations.give_back(saved)
    if grad is None:
        return None, None
    later = inverse.postponed
    inverse.postponed = None
    carrier = holder if later is None else later
    path = getattr(carrier, "path", None)
    jacobian = Jacobian(point, output, step.function, path=path, compiled=getattr(carrier, "compiled", None))
    if step.order and inverse.has_higher_order and inverse.order > 1 and not (recording or step.function):
        # The earlier repetition has the same first derivative, and must solve for other terms anyway.
        inverse.postponed = jacobian
        return grad, None
    if recording and step.function:
        return None, _pull_back_by_calling_again(step, Evaluation(point, output), grad)
    if recording or is_batched(grad):
        is_zero = is_leftover and recording and inverse.backward_passes == 1
        v = _multiply(grad, None, _Step(inverse, jacobian, transposed=True, order=step.order), is_zero)
    else:
        v = inverse.apply(jacobian, grad, transposed=True)
    direct = None if point.is_leaf else _direct_part(step, grad, v)
    if (step.order or later) and (w := inverse.null_part) is not None:
        inverse.null_part = _along_path(jacobian, grad, inverse)
        direct = None if direct is None else direct + (inverse.null_part - w)
    if step.order:
        inverse.note_solution(v)
    if recording and (step.order or (is_side_gradient and inverse.order == 2)):
        v = v + _OrderLimit.apply(output, max(step.order - 1, 0))
    return direct, v


def _along_path(jacobian: Jacobian, grad: Tensor, inverse: Inverse) -> Tensor:
    """Takes the null part of the latest solve back to the start."""
    w = inverse.null_part
    assert w is not None
    if is_batched(grad):
        raise NotImplementedError("The gradient of a solution that is not isolated cannot be vectorized.")
    if inverse.is_rounding(jacobian, w, grad):
        return w
    if jacobian.path is None:
        raise NotImplementedError(
            "The solution is not isolated, so its gradient needs the map again, which activation "
            "checkpointing and offloading do not keep. Leave this layer out of them."
        )
    return jacobian.path.pull_back(Evaluation(jacobian.point, jacobian.output), w, inverse.criteria)


def _pull_back_by_calling_again(step: _Step, recorded: Evaluation, grad: Tensor) -> Tensor:
    """Makes all the repetitions now, and has the recorded evaluation deliver their gradients."""
    assert step.function is not None
    with full_precision(grad.device):
        again = Evaluation.of(step.function, recorded.point, tracked=True)
        router = GradientRouter(recorded, again)
        if not router.is_same_map:
            raise RuntimeError("A weight was changed between an equilibrium's forward and backward passes.")
        last = _repeat(step.function, again, step.inverse)
        z = _Correction.apply(*last, None, replace(step, function=None))
        token = _CALLING_AGAIN.set(step.inverse)
        try:
            router.pull_back((again.point, z), grad)
        finally:
            _CALLING_AGAIN.reset(token)
    router.deliver()
    return torch.zeros_like(grad)


def _refuse_order() -> None:
    raise RuntimeError(
        "This derivative of the equilibrium is of a higher order than the solve prepared "
        "for. Use backward_mode='implicit' and raise SolverConfig.derivative_order."
    )


class _OrderLimit(Function):
    """Zero, which can be differentiated in reverse mode only `left` more times."""

    @staticmethod
    def forward(like: Tensor, left: int) -> Tensor:
        return torch.zeros_like(like)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.like, ctx.left = inputs

    @staticmethod
    def backward(ctx: Any, _grad: Tensor) -> tuple[Tensor | None, None]:
        if ctx.left == 0:
            _refuse_order()
        return (_OrderLimit.apply(ctx.like, ctx.left - 1) if torch.is_grad_enabled() else None), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _OrderLimit.apply(tangent, ctx.left)

    @staticmethod
    def vmap(info: Any, axes: Any, like: Tensor, left: int) -> tuple[Tensor, int]:
        return _OrderLimit.apply(like, left), axes[0]
