"""What `diagnose` returns, and how it reads in a terminal and a notebook."""

from __future__ import annotations

import html
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..solvers.result import SolveRecord
from .verdicts import EQUATION_REMEDIES, REMEDIES, WORDS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN = 12  # Equilibria in a summary.
_LISTED = 6  # Samples named for each verdict.
_WIDTH = 100
_LARGE_ERROR = 100  # Times the tolerance.


def _nothing() -> Tensor:
    return torch.empty(0, device="cpu")


@dataclass
class SolveDiagnosis:
    """One solve, forward or backward.

    Attributes:
        verdicts: For each sample: converged, rounding floor, budget spent, cycled, diverged, unstable,
            stalled, singular, non-finite or random map; for a quadratic program, infeasible or unbounded;
            or fixed steps, where nothing was solved for.
        ok: Whether the library would have gone on without an error or a warning.
        solver: The method that ended the solve.
        tolerance: The error that it was to reach, if it had one.
        iterations: Each sample's steps. Shape (samples,).
        residuals: Each sample's last residual. Shape (samples,).
        curve: The worst sample's residual at each check, by step.
    """

    verdicts: tuple[str, ...]
    ok: bool
    solver: str
    tolerance: float | None
    iterations: Tensor = field(repr=False)
    residuals: Tensor = field(repr=False)
    curve: dict[int, float] = field(repr=False)

    @classmethod
    def of(cls, record: SolveRecord, verdicts: Any, tolerance: float | None, samples: int) -> SolveDiagnosis:
        """Samples that turned out to be coupled have one record, which each of them gets."""
        copies = max(samples // max(len(verdicts), 1), 1)
        curve = dict(zip(record.checked_at, record.residuals, strict=True))
        if record.converged:  # Samples that finished early may have drifted from the answers that were kept.
            curve[record.iterations] = record.residual
        return cls(
            tuple(map(str, verdicts)) * copies,
            not record._failures.size,
            record.solver,
            tolerance,
            record.sample_iterations.repeat(copies),
            record.sample_residuals.repeat(copies),
            curve,
        )

    def __str__(self) -> str:
        samples = defaultdict(list)
        for sample, verdict in enumerate(self.verdicts):
            samples[verdict].append(sample)
        if len(samples) > 1:
            outcome = ", ".join(
                f"{len(which)} {verdict}" + ("" if verdict == "converged" else f" {_listing(which)}")
                for verdict, which in samples.items()
            )
        else:
            outcome = next(iter(samples), "empty")
        tolerance = "" if self.tolerance is None else f" (tolerance {self.tolerance:.2g})"
        steps = (
            f"{_span(self.iterations, '.0f')} steps of {self.solver}" if self.iterations.any() else "no steps"
        )
        outcome += ";\n" if len(samples) > 1 else "; "
        return f"{outcome}{steps}, residual {_worst(self.residuals)}{tolerance}"


@dataclass(frozen=True)
class Certificate:
    """A number that a family computes from its weights. While it `holds`, there is one solution.

    Attributes:
        name: The field of the family's result.
        value: That field's least value.
        requirement: What the value must satisfy, such as `> 0`.
        holds: Whether it does.
    """

    name: str
    value: float
    requirement: str
    holds: bool

    def __str__(self) -> str:
        return f"{self.name} = {self.value:.4g} {'is' if self.holds else 'is NOT'} {self.requirement}"


@dataclass(repr=False)
class EquilibriumDiagnosis:
    """One equilibrium of a model. Tensors have a row for each sample, and are empty for a model that
    solves for no fixed point. A state that is one coupled system is one sample.

    Attributes:
        name: The path of the module that solved it.
        forward: How the forward solve went.
        backward: Likewise, or None where the gradient needs no solve: an approximate or unrolled mode.
        backward_mode: That of the solve's config, or None if the gradient was not examined.
        eigenvalues: Up to six of the Jacobian at the returned state, of largest modulus, largest first.
        radius_settled: Whether Arnoldi's own estimate of the radius's error is within 3%.
        state_error: An estimate of ‖z − z*‖ / ‖z*‖. It is infinite if I − J is singular.
        gradient_error: Likewise for the gradient, with the bias of an approximate mode. It is NaN
            where it cannot be measured.
        certificate: The family's proof of a unique solution for these weights, if it has one.
        note: What sets this equilibrium apart from an ordinary solve.
        is_fixed_point: False for a root, a minimum or a program. Those iterate no map of the user's, so
            their eigenvalues are NaN.
    """

    name: str
    forward: SolveDiagnosis
    backward: SolveDiagnosis | None = None
    backward_mode: str | None = None
    eigenvalues: Tensor = field(default_factory=lambda: _nothing().view(0, 1))
    radius_settled: Tensor = field(default_factory=_nothing)
    state_error: Tensor = field(default_factory=_nothing)
    gradient_error: Tensor = field(default_factory=_nothing)
    certificate: Certificate | None = None
    note: str = ""
    is_fixed_point: bool = True

    @property
    def ok(self) -> bool:
        """Whether the forward and the backward solve both converged."""
        return self.forward.ok and (self.backward is None or self.backward.ok)

    @property
    def spectral_radius(self) -> Tensor:
        """Under 1, plain iteration converges from nearby. Other solvers do not need that."""
        return self.eigenvalues[:, 0].abs()

    @property
    def remedies(self) -> tuple[str, ...]:
        """What to do, if anything."""
        return tuple(dict.fromkeys(self._remedies()))

    def _remedies(self) -> Iterator[str]:
        if self.backward_mode is None and self.ok:
            return
        remedies = REMEDIES if self.is_fixed_point else EQUATION_REMEDIES
        # After a failed forward solve, trouble in the backward one is only a consequence.
        solves = {"forward": self.forward, "backward": self.backward if self.forward.ok else None}
        for direction, solve in solves.items():
            for verdict in dict.fromkeys(solve.verdicts if solve else ()):
                if verdict in remedies:
                    yield remedies[verdict].format(**WORDS[direction])
        if not self.ok:
            return
        limit = _LARGE_ERROR * self.forward.residuals.clamp_min(self.forward.tolerance or 0)
        if len(self.state_error) and (self.state_error > limit.clamp(1e-6, 0.1)).any():
            cause = (
                "has an eigenvalue near 1 or is far from normal"
                if self.is_fixed_point
                else "is ill-conditioned"
            )
            yield (
                f"The state's error is far above the tolerance. The Jacobian {cause}, which magnifies the "
                "map's rounding. Use float64."
            )
        elif (self.gradient_error > 0.1).any():
            exact = self.backward_mode == "implicit"
            advice = "Lower tol and backward_tol" if exact else "Use backward_mode='implicit'"
            yield f"The gradient is more than 10% off. {advice} if that matters."

    def _heading(self) -> str:
        count = len(self.forward.verdicts)
        return f"{'ok' if self.ok else 'FAILED'}, {'one system' if count == 1 else f'{count} samples'}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield "forward", str(self.forward)
        if self.backward is not None:
            yield "backward", str(self.backward)
        elif self.backward_mode is not None:
            reason = "autograd cannot follow the map" if self.backward_mode == "implicit" else "no solve"
            yield "backward", f"{self.backward_mode}; {reason}"
        if (known := self.spectral_radius.isfinite()).any():
            loose = int((~self.radius_settled[known]).sum())
            doubt = f" (not settled in {loose} of {len(known)})" if loose else ""
            unstable = self.ok and (self.spectral_radius > 1).any()
            harmless = "; over 1 would stop only plain iteration of the map itself" if unstable else ""
            yield "spectral radius", _span(self.spectral_radius[known], ".3g") + doubt + harmless
        for label, errors in (("state error", self.state_error), ("gradient error", self.gradient_error)):
            if (known := ~errors.isnan()).any():
                yield label, f"about {_worst(errors[known])}" + (" at worst" if len(errors) > 1 else "")
        if self.certificate is not None:
            yield "certificate", str(self.certificate)
        if self.note:
            yield "note", self.note
        for remedy in self.remedies:
            yield "remedy", remedy

    def __repr__(self) -> str:
        lines = []
        for label, text in self._rows():
            wrapped = (line for part in text.splitlines() for line in textwrap.wrap(part, _WIDTH - 19))
            lines += [f"  {'' if index else label:17}{line}" for index, line in enumerate(wrapped)]
        return "\n".join((f"{self.name}: {self._heading()}", *lines))

    def _repr_html_(self) -> str:
        left = 'style="text-align:left;vertical-align:top"'
        rows = "".join(
            f"<tr><th {left}>{label.replace(' ', '&nbsp;')}</th><td {left}>{html.escape(text)}</td></tr>"
            for label, text in self._rows()
        )
        colour = "" if self.ok else ' style="color:#d03b2f"'
        heading = f"<code>{html.escape(self.name)}</code>: <span{colour}>{self._heading()}</span>"
        return f'<table class="diagnosis"><tr><th colspan="2" {left}>{heading}</th></tr>{rows}</table>'


@dataclass(repr=False)
class Diagnosis(Sequence[EquilibriumDiagnosis]):
    """The equilibria of one call, in the order in which they ran. Index it by position or by name.

    Attributes:
        equilibria: The `EquilibriumDiagnosis` of each.
        stopped_by: The error, if a failed solve made later code raise one, or the backward pass did.
        finite_gradients: False if the backward pass gave NaN or infinity, in a solve or elsewhere.

    Examples:
        >>> diagnosis = diagnose(nn.Sequential(nn.Linear(2, 3), SILVALayer(3, 4)), torch.randn(5, 2))
        >>> diagnosis.ok, len(diagnosis), diagnosis["1"].spectral_radius.shape
        (True, 1, torch.Size([5]))
    """

    equilibria: list[EquilibriumDiagnosis]
    stopped_by: str | None = None
    finite_gradients: bool = True

    @property
    def ok(self) -> bool:
        """Whether every solve, forward and backward, converged, and the call went through."""
        return (
            self.stopped_by is None and self.finite_gradients and all(equilibrium.ok for equilibrium in self)
        )

    def __len__(self) -> int:
        return len(self.equilibria)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self.equilibria[key]
        by_name = {equilibrium.name: equilibrium for equilibrium in self}
        if key not in by_name:
            raise KeyError(f"No equilibrium is named {key!r}; the names are {list(by_name)}.")
        return by_name[key]

    def plot(self, figure: Figure | None = None) -> Figure:
        """Draws residual curves, iteration counts and leading eigenvalues, with matplotlib.

        Args:
            figure: Where to draw. By default pyplot makes a new one.

        Returns:
            The figure. It has a row for each of at most six equilibria, and failed ones are chosen first.

        Raises:
            ValueError: The call solved no equilibrium.
        """
        from .plots import plot

        return plot(self._most_relevant(6), figure)

    def _most_relevant(self, count: int) -> list[EquilibriumDiagnosis]:
        chosen = sorted(range(len(self)), key=lambda index: self[index].ok)[:count]
        return [self[index] for index in sorted(chosen)]

    def _remarks(self) -> Iterator[str]:
        if not self.equilibria:
            yield "The call solved no equilibrium."
        if len(self) > _SHOWN:
            failed = sum(not equilibrium.ok for equilibrium in self)
            yield f"These are {_SHOWN} of {len(self)} equilibria, of which {failed} failed."
        if not self.finite_gradients and all(equilibrium.ok for equilibrium in self):
            yield "Some gradient is not finite, though no solve failed: look at the loss and other layers."
        if self.stopped_by:
            yield f"The call then stopped with {self.stopped_by}"

    def __repr__(self) -> str:
        return "\n\n".join((*map(repr, self._most_relevant(_SHOWN)), *self._remarks()))

    def _repr_html_(self) -> str:
        tables = "".join(equilibrium._repr_html_() for equilibrium in self._most_relevant(_SHOWN))
        return tables + "".join(f"<p>{html.escape(remark)}</p>" for remark in self._remarks())


def _listing(samples: list[int]) -> str:
    return f"[{', '.join(map(str, samples[:_LISTED]))}{', ...' if len(samples) > _LISTED else ''}]"


def _worst(values: Tensor) -> str:
    return f"{float(values.max()) if len(values) else math.nan:.1e}"


def _span(values: Tensor, style: str) -> str:
    low, high = (format(float(value), style) for value in (values.aminmax() if len(values) else (0, 0)))
    return low if low == high else f"{low} to {high}"
