"""Finds out whether a linear map is a narrow band matrix, and inverts it by block cyclic reduction.

Equations on a line have such Jacobians, and there a Krylov method needs about a step for each unknown.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..products import Product

_WIDEST = 12  # Diagonals on each side.


def banded_inverse(product: Product, probe: Tensor) -> Product | None:
    """The inverse of the equilibrated map `product`, or None unless it is banded, regular and stable to
    factor without pivoting. `probe` holds a random vector for each row."""
    size = probe.shape[1]
    offsets = torch.arange(size, device=probe.device) - size // 2
    reached = product(probe * (offsets.abs() <= _WIDEST // 2)).any(0)
    width = int((offsets.abs() * reached).max()) - _WIDEST // 2 + 1
    if not 0 < width <= _WIDEST:
        return None
    solve = _reduce(*_blocks(product, probe, width))

    def inverse(rhs: Tensor) -> Tensor:
        return solve(pad(rhs, (0, -size % width)).view(len(rhs), -1, width, 1)).flatten(1)[:, :size]

    solution = inverse(probe)
    is_regular = solution.abs().max() * size**0.5 * torch.finfo(probe.dtype).eps < 0.03
    return inverse if is_regular and (product(solution) - probe).abs().max() < 0.1 else None


def _blocks(product: Product, like: Tensor, width: int) -> list[Tensor]:
    """The blocks below, on and above the diagonal, each (rows, blocks, width, width). Columns that are three
    blocks apart share no row, so one product gives them all."""
    rows, size = like.shape
    colours = torch.arange(size, device=like.device) % (3 * width)
    columns = torch.stack([product((colours == c).to(like).expand_as(like)) for c in range(3 * width)], 2)
    columns = pad(columns, (0, 0, 0, -size % width)).view(rows, -1, width, 3, width).transpose(2, 3)
    index = torch.arange(columns.shape[1], device=like.device)
    blocks = [columns[:, index, (index + shift) % 3] for shift in (-1, 0, 1)]
    blocks[1][:, -1].diagonal(dim1=1, dim2=2)[:, size % width or width :] = 1  # The padding's equations.
    return blocks


def _previous(blocks: Tensor) -> Tensor:
    return pad(blocks, (0, 0, 0, 0, 1, -1))


def _reduce(below: Tensor, diagonal: Tensor, above: Tensor) -> Product:
    """Eliminates every second block, and recurses on the rest."""
    count = diagonal.shape[1]
    if count == 1:
        return torch.linalg.inv_ex(diagonal)[0].matmul
    to_even = (0, 0, 0, 0, 0, count % 2)
    below, diagonal, above = (pad(part, to_even) for part in (below, diagonal, above))
    diagonal[:, count:].diagonal(dim1=2, dim2=3).fill_(1)
    odd_below = below[:, 1::2]
    odd_above = above[:, 1::2]
    odd_inverse = torch.linalg.inv_ex(diagonal[:, 1::2])[0]
    left = below[:, ::2] @ _previous(odd_inverse)
    right = above[:, ::2] @ odd_inverse
    remaining = diagonal[:, ::2] - left @ _previous(odd_above) - right @ odd_below
    solve_even = _reduce(-left @ _previous(odd_below), remaining, -right @ odd_above)

    def solve(rhs: Tensor) -> Tensor:
        rhs = pad(rhs, to_even)
        even = solve_even(rhs[:, ::2] - left @ _previous(rhs[:, 1::2]) - right @ rhs[:, 1::2])
        following = pad(even, (0, 0, 0, 0, -1, 1))
        odd = odd_inverse @ (rhs[:, 1::2] - odd_below @ even - odd_above @ following)
        return torch.stack((even, odd), 2).flatten(1, 2)[:, :count]

    return solve
