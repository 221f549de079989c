"""One row of results: our default against a peer's fastest setting at equal error."""

from functools import cache
from math import inf

import store
from measure import ALLOWED_ERROR, race, relative_error, search
from peers import TOL

TOLERANCES = (1e-3, 3e-4, 1e-4, 3e-5, TOL, 3e-6, 1e-6, 3e-7, 1e-7)
_ROUNDING = 1e-6  # No peer is asked to come nearer than this in float32.


def errors_from(truth, slack=1):
    """The error of an output and a dictionary of gradients: the larger of the two relative errors,
    after dividing the gradient's by `slack`."""
    exact_output, exact = truth

    def error_of(result):
        output, gradients = result
        gradient = relative_error([gradients[name] for name in exact], exact.values()) if exact else 0
        return max(relative_error([output], [exact_output]), gradient / slack)

    return error_of


def split(name):
    """A setting's name without its tolerance, and that tolerance."""
    base, _, tol = name.partition(", tol=")
    return base, float(tol or TOL)


def _at(name, tol):
    return split(name)[0] + f", tol={tol:g}" * (tol != TOL)


def nominal_setting(row):
    return row.get("nominal_setting", row.get("setting"))


class _Peer:
    """Trials of one peer's settings on one problem."""

    def __init__(self, prepare, error_of, has_tolerance):
        self.function = cache((lambda name: prepare(*split(name))) if has_tolerance else prepare)
        self.error_of = error_of

    def search(self, names, allowed, patience, tighter=()):
        return search(names, self.function, self.error_of, allowed, patience, tighter)

    def retried(self, name, patience):
        """A trial of this setting, or None if it fails, takes too long or is no longer offered."""
        try:
            return next(iter(self.search([name], inf, patience)), None)
        except KeyError:
            return None

    def tuned(self, trial, goal, patience):
        """The same setting at the loosest tolerance whose error is within `goal`. If none is, at the
        loosest within twice the least error."""
        rung = TOLERANCES.index(split(trial.name)[1])
        is_near = trial.error <= goal
        trials = [trial]
        for tol in reversed(TOLERANCES[:rung]) if is_near else TOLERANCES[rung + 1 :]:
            if not (other := self.retried(_at(trial.name, tol), patience)):
                break
            trials.append(other)
            if (other.error <= goal) != is_near:
                break
        least = min(each.error for each in trials)
        near = [each for each in trials if each.error <= (goal if least <= goal else 2 * least)]
        return max(near, key=lambda each: split(each.name)[1])

    def at_equal_error(self, nominal, stored, names, goal):
        """The fastest trial that is as near as `goal`, or as near as twice the nominal time can buy."""
        patience = 2 * nominal.seconds + 0.005
        if stored and (trial := nominal if stored == nominal.name else self.retried(stored, patience)):
            return self.tuned(trial, goal, patience)
        best = self.tuned(nominal, goal, patience)
        base, tol = split(best.name)
        if tol >= split(nominal.name)[1]:
            return best
        # A tighter tolerance may favour another solver, or another may be near enough without one.
        others = [_at(name, each) for name in names if name != base for each in (TOL, tol)]
        allowed = max(goal, best.error)
        rival = self.search([best.name, *others], allowed, patience)[:1]
        return self.tuned(rival[0], allowed, patience) if rival and rival[0].name != best.name else best


def contest(
    key,
    ours,
    error,
    names,
    prepare,
    error_of,
    has_tolerance=False,
    allowed=ALLOWED_ERROR,
    patience=2.5,
    budget=0.25,
):
    """The row, and the names of the peer's best settings at the nominal tolerance.

    Args:
        key: The row's. The settings stored under it spare the search.
        ours, error: Our function, and how wrong it is.
        names: Of the settings to search.
        prepare: Gives the peer's function for a name. This is not timed.
        has_tolerance: `prepare` takes a tolerance too, which is then tuned until the peer's error is
            within three times ours. The `nominal_` fields hold the comparison without that tuning.
        allowed: A peer that is further off than this, and than three times our error, is inaccurate.
        patience: As in `search`.
    """
    peer = _Peer(prepare, error_of, has_tolerance)
    allowed = max(allowed, 3 * error)
    stored = store.earlier.get(key, {})
    trials = _reused(stored, peer, allowed, patience)
    if not trials:
        stored = {}
        tighter = {name: _at(name, TOL / 10) for name in names if has_tolerance}
        trials = peer.search(names, allowed, patience, tighter)
    if not trials:
        return {"ms": 1e3 * race(ours, budget=budget)[0], "error": error}, []
    nominal = equal = trials[0]
    is_tuned = has_tolerance and nominal.error <= allowed
    if is_tuned:
        earlier = stored["setting"] if "nominal_setting" in stored else None
        equal = peer.at_equal_error(nominal, earlier, names, max(3 * error, _ROUNDING))
    seconds = {trial.name: trial.seconds for trial in (nominal, equal)}
    quick = list(seconds) if nominal.seconds < 1 else []  # Otherwise the trial was turn enough.
    our_seconds, *times = race(ours, *map(peer.function, quick), budget=budget)
    seconds.update(zip(quick, times, strict=True))
    row = {
        "ratio": seconds[equal.name] / our_seconds,
        "ms": 1e3 * our_seconds,
        "peer_ms": 1e3 * seconds[equal.name],
        "error": error,
        "peer_error": equal.error,
        "accurate": equal.error <= allowed,
        "setting": equal.name,
    }
    if is_tuned:
        row["nominal_ratio"] = seconds[nominal.name] / our_seconds
        row["nominal_error"] = nominal.error
        row["nominal_setting"] = nominal.name
    return row, [trial.name for trial in trials]


def _reused(row, peer, allowed, patience):
    """A list of one trial, of the stored setting. Empty if there is none or it has lost its accuracy."""
    if "setting" not in row:
        return []
    limit = allowed if row["accurate"] else max(allowed, 2 * (row["peer_error"] or inf))
    trial = peer.retried(nominal_setting(row), 2 * patience)
    return [trial] if trial and trial.error <= limit else []
