"""One row of results: our default against a peer's fastest setting at equal accuracy."""

from functools import cache
from math import inf

import store
from measure import ALLOWED_ERROR, race, relative_error, search


def errors_from(truth, slack=1):
    """The error of an output and a dictionary of gradients: the larger of the two relative errors,
    after dividing the gradient's by `slack`."""
    exact_output, exact = truth

    def error_of(result):
        output, gradients = result
        gradient = relative_error([gradients[name] for name in exact], exact.values()) if exact else 0
        return max(relative_error([output], [exact_output]), gradient / slack)

    return error_of


def _reused(row, prepare, error_of, allowed, patience):
    """A list of one trial, of the stored setting. Empty if there is none or it has lost its accuracy."""
    if "setting" not in row:
        return []
    limit = allowed if row["accurate"] else max(allowed, 2 * (row["peer_error"] or inf))
    try:
        trials = search([row["setting"]], prepare, error_of, allowed, 2 * patience)
    except KeyError:  # The setting is no longer offered.
        return []
    return [trial for trial in trials if trial.error <= limit]


def contest(
    key, ours, error, names, prepare, error_of, tighter=(), allowed=ALLOWED_ERROR, patience=2.5, budget=0.25
):
    """The row, and the names of the peer's best settings.

    Args:
        key: The row's. The setting stored under it spares the search.
        ours, error: Our function, and how wrong it is. A peer may be three times as wrong.
        names: Of the settings to search.
        prepare: Gives the peer's function for a name. This is not timed.
        tighter, patience: As in `search`.
    """
    allowed, prepare = max(allowed, 3 * error), cache(prepare)
    trials = _reused(store.earlier.get(key, {}), prepare, error_of, allowed, patience)
    trials = trials or search(names, prepare, error_of, allowed, patience, tighter)
    if not trials:
        return {"ms": 1e3 * race(ours, budget=budget)[0], "error": error}, []
    winner = trials[0]
    if winner.seconds < 1:
        seconds, peer_seconds = race(ours, prepare(winner.name), budget=budget)
    else:  # The trial was turn enough.
        seconds, peer_seconds = *race(ours, budget=budget), winner.seconds
    return {
        "ratio": peer_seconds / seconds,
        "ms": 1e3 * seconds,
        "peer_ms": 1e3 * peer_seconds,
        "error": error,
        "peer_error": winner.error,
        "accurate": winner.error <= allowed,
        "setting": winner.name,
    }, [trial.name for trial in trials]
