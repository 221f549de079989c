"""Every family through every interface, against `silva-networks` with the same weights."""

import copy
import inspect
from dataclasses import replace
from functools import cache, cached_property, partial
from math import inf

import measure
import store
import torch
from cases import CASES
from contest import contest, errors_from
from measure import in_float64, on_device, peak_megabytes
from peers import TOL, Counter, load_peer
from profiles import profile

from silva_networks.families.registry import available_silva_families, find_family

SIZES, WEIGHTS = ("small", "usual", "large"), ("fresh", "trained")
# The options of each gradient mode. The peer has them under the same names, but has no reversible mode.
MODES = {
    "unrolled": {},
    "phantom": {"phantom_steps": 4, "phantom_tau": 0.8},
    "jfb": {},
    "neumann": {},
    "shine": {},
    "reversible": {"max_iter": 4, "on_failure": "ignore"},
}
ROWS = (
    *(("train", size, weights) for weights in WEIGHTS for size in SIZES),
    *(("infer", size, "trained") for size in ("one", "usual", "large")),
    *((interface, "usual", "trained") for interface in ("result", "second", *MODES)),
)
_INFERENCE = ("infer", "result")
_SOLVERS = ("picard", "broyden")  # Under a gradient mode.
_SLOW_MS = 500  # A peer that takes longer at the usual size is spared the large one, and the memory trace.


class Bench:
    """The rows of one case."""

    def __init__(self, case):
        self.case, self.finalists = case, {}
        self.batch, self.truth = cache(self._batch), cache(self._truth)

    def count(self, size):
        """The smallest graph stands in for a batch of one."""
        small, usual = self.case.sizes
        one = small if self.case.unit == "nodes" else 1
        return {"one": one, "small": small, "usual": usual, "large": 10 * usual}[size]

    def _batch(self, size):
        torch.manual_seed(1)
        return on_device(self.case.data(self.count(size)))

    @cached_property
    def fresh(self):
        torch.manual_seed(0)
        model = self.case.build().to(measure.device)
        if self.case.constrain:
            self.case.constrain(model)
        return model

    @cached_property
    def trained(self):
        case, model = self.case, copy.deepcopy(self.fresh)
        start = [(key, f"{value.double().sum():.3g}") for key, value in model.state_dict().items()]
        key = case.name, case.sizes, case.rate, case.updates, start
        model.load_state_dict(store.cached(key, partial(self._train, model)))
        return model

    def _train(self, model):
        case = self.case
        torch.manual_seed(2)
        optimizer = torch.optim.Adam(model.parameters(), case.rate)
        for _ in range(case.updates):
            batch = on_device(case.data(self.count("usual") // 2))
            loss = case.lesson(model, batch) if case.lesson else self._loss(case.call, model, batch)[1]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if case.constrain:
                case.constrain(model)
        return {key: value.cpu() for key, value in model.state_dict().items()}

    def _loss(self, call, model, batch):
        if self.case.objective:
            return self.case.objective(model, batch)
        output = call(model, batch)
        return output, self.case.loss(output, batch.target)

    def _stepper(self, interface, model, call, batch, names):
        """A function that gives the output, and the gradients of the named weights."""
        model.train(interface not in _INFERENCE)
        if interface in _INFERENCE:
            keywords = {"return_result": True} if interface == "result" else {}
            return torch.no_grad()(lambda: (call(model, batch, **keywords), {}))
        weights = [model.get_parameter(name) for name in names]

        def step():
            output, loss = self._loss(call, model, batch)
            if interface == "second":
                slopes = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
                loss = sum(slope.square().sum() for slope in slopes)
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            return output, dict(zip(names, gradients, strict=True))

        return step

    def ours(self, interface, model, batch):
        model = copy.deepcopy(model)
        if interface in MODES:
            model.config = replace(model.config, backward_mode=interface, **MODES[interface])
        return self._stepper(interface, model, self.case.call, batch, dict(model.named_parameters()))

    def _peer(self, interface, model, batch, setting):
        case, options = self.case, dict(setting.options)
        if setting.solver:
            options["config"] = setting.config(int(not case.coupled), case.budget, **MODES.get(interface, {}))
        peer = case.peer(load_peer("silva_networks"), model, **options).to(measure.device)
        peer.load_state_dict(case.weights(model.state_dict()), strict=False)
        if setting.layout:
            x, graph = batch.inputs
            convert = {"coo": graph.coalesce, "csr": graph.to_sparse_csr, "dense": graph.to_dense}
            batch = batch._replace(inputs=(x, convert[setting.layout]()))
        names = case.weights(dict(model.named_parameters()))
        return peer, self._stepper(interface, peer, case.peer_call or case.call, batch, names)

    def _key(self, *words):
        return "/".join((self.case.name, *words))

    def _by_name(self, interface):
        """Every setting that a row of this interface may have stored."""
        settings = list(self.case.settings)
        if interface in MODES:
            settings = [
                replace(s, backward=interface, solver=solver) for s in settings for solver in _SOLVERS
            ]
        elif interface in _INFERENCE:
            settings = [replace(s, backward="unrolled") for s in settings]
        return {str(s): s for setting in settings for s in (setting, replace(setting, tol=TOL / 10))}

    def _finalists(self, interface, weights):
        """The peer's two best settings at the usual size, or the one that is stored, and the best one's
        time in milliseconds."""
        if (interface, weights) not in self.finalists:
            stored = store.earlier.get(self._key(interface, "usual", weights), {})
            if setting := self._by_name(interface).get(stored.get("setting")):
                return [setting], stored["peer_ms"]
            self.row(interface, "usual", weights)
        return self.finalists[interface, weights]

    def _settings(self, interface, size, weights):
        """The small and usual training steps search them all. Other rows build on what those found."""
        settings = self.case.settings
        if size == "large":
            finalists, milliseconds = self._finalists(interface, weights)
            sparse = [s for s in finalists if s.layout != "dense"] or settings[:6]
            settings = sparse if milliseconds < _SLOW_MS else ()
        elif interface == "reversible" or (interface in MODES and not settings[0].solver):
            settings = ()
        elif interface in MODES:
            solvers = ["broyden"] if interface == "shine" else _SOLVERS
            best = self._finalists("train", weights)[0][:1]
            settings = [replace(s, backward=interface, solver=solver) for s in best for solver in solvers]
        elif interface != "train":
            chosen = [(s.options, s.layout) for s in self._finalists("train", weights)[0]]
            settings = [s for s in settings if (s.options, s.layout) in chosen or not s.solver]
        if interface in _INFERENCE:
            settings = [replace(s, backward="unrolled") for s in settings]
        return {str(setting): setting for setting in settings}

    def row(self, interface, size, weights):
        case, model, batch = self.case, getattr(self, weights), self.batch(size)
        if interface in MODES and not hasattr(model, "config"):
            return None
        if interface == "result" and "return_result" not in inspect.signature(model.forward).parameters:
            return None
        ours, error_of = self.ours(interface, model, batch), self._judge(interface, size, weights)
        settings = self._settings(interface, size, weights)
        tighter = {
            name: replace(s, tol=TOL / 10) for name, s in settings.items() if s.solver and s.tol == TOL
        }
        names = list(settings)
        settings = self._by_name(interface) | settings
        row, best = contest(
            self._key(interface, size, weights),
            ours,
            error_of(self._as_peer(ours())),
            names,
            lambda name: self._peer(interface, model, batch, settings[name])[1],
            error_of,
            {name: str(setting) for name, setting in tighter.items()},
            case.allowed,
            patience=10 if size == "large" else 2.5,
            budget=0.25 if interface == "train" else 0.1,
        )
        row["size"] = f"{self.count(size)} {case.unit}"
        if interface == "train":
            row |= profile(ours, row["ms"]) | {"mb": peak_megabytes(ours)}
        if size == "usual":
            self.finalists[interface, weights] = (
                [settings[name] for name in best[:2]],
                row.get("peer_ms", inf),
            )
            if interface == "train" and best:
                peer, step = self._peer(interface, model, batch, settings[best[0]])
                row["peer_work"] = _work(peer, step)
                row["peer_mb"] = peak_megabytes(step) if row["peer_ms"] < _SLOW_MS else None
        return row

    def _truth(self, interface, size, weights):
        model = copy.deepcopy(getattr(self, weights)).double()
        output, gradients = self._as_peer(self.ours(interface, model, in_float64(self.batch(size)))())
        return output.detach(), gradients

    def _judge(self, interface, size, weights):
        """The error from our own model in float64. An approximate gradient depends on how each library
        splits the map, so there only the outputs are held equal."""
        exact = "infer" if interface in _INFERENCE else "train" if interface in MODES else interface
        output, gradients = self.truth(exact, size, weights)
        approximate = interface in MODES and interface != "unrolled"
        return errors_from((output, {} if approximate else gradients), self.case.slack)

    def _as_peer(self, result):
        output, gradients = result
        return output, gradients and self.case.weights(gradients)


def _work(peer, step):
    counter = Counter()
    with counter.in_peer_solves():
        step()
    if not counter.work and hasattr(peer, "transition"):
        with peer.transition.register_forward_hook(lambda _, __, image: counter.note(image)):
            step()
    return counter.work or None


def jobs():
    if missing := set(available_silva_families()) - {find_family(case.name).key for case in CASES}:
        raise LookupError(f"cases.py has no case for {', '.join(sorted(missing))}.")
    for case in CASES:
        bench = Bench(case)
        yield {f"{case.name}/{'/'.join(row)}": partial(bench.row, *row) for row in ROWS}
