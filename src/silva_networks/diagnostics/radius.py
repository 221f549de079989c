"""A spectral radius that is cheap enough to log in training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.modes import full_precision, ordinary_tensors, outside_inference, uncompiled
from .._torch.saving import unhooked
from ..solvers.calls import user_problem
from ..solvers.checks import check_counts, suggests_keywords
from ..solvers.config import SolverConfig
from ..solvers.problem import Map
from ..solvers.state import State
from ..solvers.task import Task
from .linearization import Linearization
from .spectrum import estimate_radius


@suggests_keywords
@uncompiled
def spectral_radius(
    f: Map,
    z: State,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    batch_dims: int | None = None,
    sample_index: Tensor | None = None,
    has_aux: bool = False,
    steps: int = 20,
) -> Tensor:
    """Estimates each sample's spectral radius: the largest |eigenvalue| of the Jacobian of `f` at `z`.

    Under 1, plain iteration converges from near `z`, and each step cuts the error by about this factor.
    It costs two calls of `f` and about `steps` backward passes through one of them. Buffers, gradients
    and the global random generators are left as they were.

    Args:
        f: The map, as for `solve_equilibrium`. Of a `DEQLayer`, it is `layer.transition`.
        z: The state, usually a solution: a real or complex tensor, or a tuple or dict of them.
        args: Further arguments of `f`.
        kwargs: Keyword arguments of `f`.
        batch_dims: How many leading axes of the state hold independent samples. By default the state is
            one system. Samples that `f` couples, as BatchNorm does, all get the radius of the whole.
        sample_index: In place of `batch_dims`, the sample of each index along the state's first axis.
            Shape (nodes,). In a large batch whose largest sample is over 16 times the mean, all samples
            get the largest radius.
        has_aux: `f` returns `(z, aux)`.
        steps: The number of Jacobian products. The result is exact for a sample of at most this many
            numbers. Otherwise the default is within about 8%, but too large for a Jacobian that is far from
            normal. More steps come closer.

    Returns:
        The radii, shaped like the batch axes, or (samples,) with `sample_index`. They have no gradient;
        `jacobian_regularization` is the loss. A sample whose Jacobian is not finite gets NaN.

    Raises:
        ValueError: `steps` is not positive, or `f` does not return a state shaped like `z`.

    Examples:
        >>> turn = torch.tensor([[0.0, 1.0], [-1.0, 0.0]])
        >>> gain = torch.tensor([[0.5], [-2.0]])
        >>> spectral_radius(lambda z: gain * z @ turn, torch.ones(2, 2), batch_dims=1)
        tensor([0.5000, 2.0000])
    """
    check_counts(steps=steps)
    config = SolverConfig()
    with outside_inference(), torch.no_grad(), unhooked():
        z, args, kwargs = ordinary_tensors((z, args, kwargs))
        task = Task(user_problem(f, z, config, args, kwargs, batch_dims, sample_index, has_aux), config)
        with full_precision(task.layout.device):
            radii = _radii(task, steps)
    return radii.to(task.layout.dtype).to(task.layout.device)


def _radii(task: Task, steps: int) -> Tensor:
    layout = task.layout
    if layout.sample_index is None:
        shape = layout.parts(task.problem.start)[0].shape[: layout.batch_dims]
    else:
        shape = torch.bincount(layout.sample_index).shape
    if layout.rows * layout.size == 0:
        return torch.zeros(shape, device="cpu")
    task.inspect(verifies=False)
    assert task.freezer is not None
    try:
        linearization = Linearization(task, _packed_start(task))
        radii = estimate_radius(linearization.product, linearization.z, steps)
    finally:
        task.freezer.undo()
    return radii.expand(shape.numel()).reshape(shape).clone()


def _packed_start(task: Task) -> Tensor:
    """Entries at −∞, such as padding in the log domain, are no unknowns."""
    z = task.layout.pack(task.problem.start)
    if z.isneginf().any():
        task.layout.pin(torch.where(z.isneginf(), z, 0))
    return task.layout.pack(task.problem.start)
