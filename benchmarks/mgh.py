"""The test problems of Moré, Garbow and Hillstrom (1981), with their standard starts.

`RESIDUALS` has the paper's 35 sets of residuals, whose sums of squares are its minimisation problems.
`EQUATIONS` has its 14 systems, at the 22 sizes of MINPACK's tests.
"""

import math
from functools import partial

import torch
from torch.nn.functional import pad


def _count(last, first=1):
    return torch.arange(first, last + 1, dtype=torch.float64)


def _data(text):
    return torch.tensor([float(word) for word in text.split()], dtype=torch.float64)


def _join(*parts):
    return torch.cat([part.reshape(-1) for part in parts])


def rosenbrock(x):
    return _join(10 * (x[1::2] - x[::2] ** 2), 1 - x[::2])


def freudenstein_roth(x):
    a, b = x
    return _join(a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b)


def powell_badly_scaled(x):
    return _join(1e4 * x.prod() - 1, (-x).exp().sum() - 1.0001)


def brown_badly_scaled(x):
    return _join(x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2)


def beale(x):
    return _data("1.5 2.25 2.625") - x[0] * (1 - x[1] ** _count(3))


def jennrich_sampson(x):
    i = _count(10)
    return 2 + 2 * i - (i * x[0]).exp() - (i * x[1]).exp()


def helical_valley(x):
    turn = (x[1] / x[0]).atan() / (2 * math.pi) + 0.5 * (x[0] < 0)
    return _join(10 * (x[2] - 10 * turn), 10 * (x[:2].norm() - 1), x[2])


def bard(x):
    y = _data(".14 .18 .22 .25 .29 .32 .35 .39 .37 .58 .73 .96 1.34 2.10 4.39")
    u = _count(15)
    return y - x[0] - u / ((16 - u) * x[1] + u.minimum(16 - u) * x[2])


def gaussian(x):
    y = _data(".0009 .0044 .0175 .0540 .1295 .2420 .3521 .3989")
    return x[0] * (-x[1] * ((8 - _count(15)) / 2 - x[2]) ** 2 / 2).exp() - _join(y, y[:-1].flip(0))


def meyer(x):
    y = _data("34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872")
    return x[0] * (x[1] / (45 + 5 * _count(16) + x[2])).exp() - y


def gulf(x):
    t = _count(99) / 100
    y = 25 + (-50 * t.log()) ** (2 / 3)
    return (-((y - x[1]).abs() ** x[2]) / x[0]).exp() - t


def box(x):
    t = _count(10) / 10
    return (-t * x[0]).exp() - (-t * x[1]).exp() - x[2] * ((-t).exp() - (-10 * t).exp())


def powell_singular(x):
    a, b, c, d = x.view(-1, 4).T
    return _join(a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2)


def wood(x):
    a, b, c, d = x
    return _join(
        10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c, 10**0.5 * (b + d - 2), (b - d) / 10**0.5
    )


def kowalik_osborne(x):
    y = _data(".1957 .1947 .1735 .1600 .0844 .0627 .0456 .0342 .0323 .0235 .0246")
    u = _data("4 2 1 .5 .25 .167 .125 .1 .0833 .0714 .0625")
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


def brown_dennis(x):
    t = _count(20) / 5
    return (x[0] + t * x[1] - t.exp()) ** 2 + (x[2] + x[3] * t.sin() - t.cos()) ** 2


def osborne_1(x):
    y = _data(
        ".844 .908 .932 .936 .925 .908 .881 .850 .818 .784 .751 .718 .685 .658 .628 .603 .580 .558 .538 .522 "
        ".506 .490 .478 .467 .457 .448 .438 .431 .424 .420 .414 .411 .406"
    )
    t = 10 * _count(32, 0)
    return y - x[0] - x[1] * (-t * x[3]).exp() - x[2] * (-t * x[4]).exp()


def biggs(x):
    t = _count(13) / 10
    y = (-t).exp() - 5 * (-10 * t).exp() + 3 * (-4 * t).exp()
    return x[2] * (-t * x[0]).exp() - x[3] * (-t * x[1]).exp() + x[5] * (-t * x[4]).exp() - y


def osborne_2(x):
    y = _data(
        "1.366 1.191 1.112 1.013 .991 .885 .831 .847 .786 .725 .746 .679 .608 .655 .616 .606 .602 .626 .651 "
        ".724 .649 .649 .694 .644 .624 .661 .612 .558 .533 .495 .500 .423 .395 .375 .372 .391 .396 .405 .428 "
        ".429 .523 .562 .607 .653 .672 .708 .633 .668 .645 .632 .591 .559 .597 .625 .739 .710 .729 .720 .636 "
        ".581 .428 .292 .162 .098 .054"
    )
    t = _count(64, 0) / 10
    return y - x[0] * (-t * x[4]).exp() - (-((t[:, None] - x[8:]) ** 2) * x[5:8]).exp() @ x[1:4]


def watson(x):
    powers = (_count(29) / 29)[:, None] ** _count(len(x) - 1, 0)
    slopes = powers[:, :-1] @ (_count(len(x) - 1) * x[1:])
    return _join(slopes - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1)


def penalty_1(x):
    return _join(1e-5**0.5 * (x - 1), x @ x - 0.25)


def penalty_2(x):
    i = _count(len(x))
    grown, target = (x / 10).exp(), (i / 10).exp()
    pairs = grown[1:] + grown[:-1] - target[1:] - target[:-1]
    small = 1e-5**0.5 * _join(pairs, grown[1:] - math.exp(-0.1))
    return _join(x[0] - 0.2, small, i.flip(0) @ x**2 - 1)


def variably_dimensioned(x):
    total = _count(len(x)) @ (x - 1)
    return _join(x - 1, total, total**2)


def trigonometric(x):
    return len(x) - x.cos().sum() + _count(len(x)) * (1 - x.cos()) - x.sin()


def brown_almost_linear(x):
    return _join(x[:-1] + x.sum() - len(x) - 1, x.prod() - 1)


def _grid(size):
    return _count(size) / (size + 1)


def boundary_value(x):
    ends = pad(x, (1, 1))
    return 2 * x - ends[:-2] - ends[2:] + (x + _grid(len(x)) + 1) ** 3 / (2 * (len(x) + 1) ** 2)


def integral_equation(x):
    t = _grid(len(x))
    kernel = t.minimum(t[:, None]) * (1 - t.maximum(t[:, None]))
    return x + kernel @ (x + t + 1) ** 3 / (2 * (len(x) + 1))


def broyden_tridiagonal(x):
    ends = pad(x, (1, 1))
    return (3 - 2 * x) * x - ends[:-2] - 2 * ends[2:] + 1


def broyden_banded(x):
    offset = _count(len(x)) - _count(len(x))[:, None]
    band = ((offset >= -5) & (offset <= 1) & (offset != 0)).double()
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


def linear_full_rank(x):
    return pad(x, (0, 10)) - x.sum() / 10 - 1


def linear_rank_1(x):
    return _count(20) * (_count(10) @ x) - 1


def linear_zero_borders(x):
    return pad(_count(18), (1, 1)) * (_count(9, 2) @ x[1:-1]) - 1


def chebyquad(x):
    polynomials = [torch.ones_like(x), 2 * x - 1]
    for _ in range(len(x) - 1):
        polynomials.append(2 * polynomials[1] * polynomials[-1] - polynomials[-2])
    i = _count(len(x))
    return torch.stack(polynomials[1:]).mean(1) + torch.where(i % 2 == 0, 1 / (i**2 - 1), 0)


def sum_of_squares(residuals):
    return lambda x: residuals(x).square().sum()


def _stationarity(residuals):
    return torch.func.grad(sum_of_squares(residuals))


_full = partial(torch.full, dtype=torch.float64)

# Each has its start, and the published values of its local minima.
RESIDUALS = {
    "rosenbrock": (rosenbrock, _data("-1.2 1"), [0]),
    "freudenstein-roth": (freudenstein_roth, _data(".5 -2"), [0, 48.9842]),
    "powell-badly-scaled": (powell_badly_scaled, _data("0 1"), [0]),
    "brown-badly-scaled": (brown_badly_scaled, _data("1 1"), [0]),
    "beale": (beale, _data("1 1"), [0]),
    "jennrich-sampson": (jennrich_sampson, _data(".3 .4"), [124.362]),
    "helical-valley": (helical_valley, _data("-1 0 0"), [0]),
    "bard": (bard, _data("1 1 1"), [8.21487e-3]),
    "gaussian": (gaussian, _data(".4 1 0"), [1.12793e-8]),
    "meyer": (meyer, _data(".02 4000 250"), [87.9458]),
    "gulf": (gulf, _data("5 2.5 .15"), [0]),
    "box": (box, _data("0 10 20"), [0]),
    "powell-singular": (powell_singular, _data("3 -1 0 1"), [0]),
    "wood": (wood, _data("-3 -1 -3 -1"), [0]),
    "kowalik-osborne": (kowalik_osborne, _data(".25 .39 .415 .39"), [3.07505e-4]),
    "brown-dennis": (brown_dennis, _data("25 5 -5 -1"), [85822.2]),
    "osborne-1": (osborne_1, _data(".5 1.5 -1 .01 .02"), [5.46489e-5]),
    "biggs": (biggs, _data("1 2 1 1 1 1"), [0, 5.65565e-3]),
    "osborne-2": (osborne_2, _data("1.3 .65 .65 .7 .6 3 5 7 2 4.5 5.5"), [4.01377e-2]),
    "watson": (watson, _full((9,), 0), [1.39976e-6]),
    "extended-rosenbrock": (rosenbrock, _data("-1.2 1").repeat(5), [0]),
    "extended-powell": (powell_singular, _data("3 -1 0 1").repeat(3), [0]),
    "penalty-1": (penalty_1, _count(10), [7.08765e-5]),
    "penalty-2": (penalty_2, _full((10,), 0.5), [2.93660e-4]),
    "variably-dimensioned": (variably_dimensioned, 1 - _count(10) / 10, [0]),
    "trigonometric": (trigonometric, _full((10,), 0.1), [0, 2.79506e-5]),
    "brown-almost-linear": (brown_almost_linear, _full((10,), 0.5), [0, 1]),
    "boundary-value": (boundary_value, _grid(10) * (_grid(10) - 1), [0]),
    "integral-equation": (integral_equation, _grid(10) * (_grid(10) - 1), [0]),
    "broyden-tridiagonal": (broyden_tridiagonal, _full((10,), -1), [0]),
    "broyden-banded": (broyden_banded, _full((10,), -1), [0]),
    "linear-full-rank": (linear_full_rank, _full((10,), 1), [10]),
    "linear-rank-1": (linear_rank_1, _full((10,), 1), [380 / 82]),
    "linear-zero-borders": (linear_zero_borders, _full((10,), 1), [454 / 74]),
    "chebyquad": (chebyquad, _grid(8), [3.51687e-3]),
}

_SQUARE = (
    "rosenbrock powell-singular powell-badly-scaled helical-valley boundary-value integral-equation "
    "trigonometric broyden-tridiagonal broyden-banded"
)
EQUATIONS = {
    **{name: RESIDUALS[name][:2] for name in _SQUARE.split()},
    **{
        name: (_stationarity(RESIDUALS[name][0]), RESIDUALS[name][1])
        for name in ("wood", "variably-dimensioned")
    },
    **{f"watson-{n}": (_stationarity(watson), _full((n,), 0)) for n in (6, 9)},
    **{f"chebyquad-{n}": (chebyquad, _grid(n)) for n in range(5, 10)},  # With 8 it has no root.
    **{f"brown-almost-linear-{n}": (brown_almost_linear, _full((n,), 0.5)) for n in (10, 30, 40)},
    "integral-equation-1": (integral_equation, _grid(1) * (_grid(1) - 1)),
}
