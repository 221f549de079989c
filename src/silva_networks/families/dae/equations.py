"""The user's f and g, which are written for one sample, on many points at once."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._torch.batching import map_rows
from ...solvers.checks import check_shape

Equation = Callable[..., Tensor]
Field = Callable[[Tensor, Tensor | None], Tensor]  # `evaluate`, from the points and their times.


def evaluate(equations: list[Equation], split: int, points: Tensor, times: Tensor | None) -> Tensor:
    """f beside g, for (count, width) points whose first `split` columns are y."""

    def on_one(y: Tensor, z: Tensor, *time: Tensor) -> list[Tensor]:
        values = [equation(*time, y, z) for equation in equations]
        for name, value, part in zip(("dynamics", "constraint"), values, (y, z), strict=False):
            if not isinstance(value, Tensor) or value.shape != part.shape:
                check_shape(f"{name}(y, z)", value, len(part))
        return values

    time = () if times is None else (times,)
    try:
        values = map_rows(on_one, *points.tensor_split([split], 1), *time)
    except RuntimeError as error:
        error.add_note(
            "dynamics and constraint run under torch.vmap: "
            "use torch.stack and torch.where in them, not torch.tensor, item or if."
        )
        raise
    return values[0] if len(values) == 1 else torch.cat(values, 1)
