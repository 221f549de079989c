"""Every family through every interface, against `silva-networks` with the same weights."""

import copy
from dataclasses import replace
from functools import cache, cached_property, partial
from math import inf

import measure
import store
import torch
from cases import CASES
from contest import contest, errors_from, nominal_setting, split
from measure import compile_seconds, in_float64, on_device, peak_megabytes
from peers import TOL, load_peer

from silva_networks.families.registry import available_silva_families, find_family

SIZES, WEIGHTS = ("small", "usual", "large"), ("fresh", "trained")
# The options of each gradient mode. The peer has them under the same names.
MODES = {
    "unrolled": {},
    "phantom": {"phantom_steps": 4, "phantom_tau": 0.8},
    "jfb": {},
    "neumann": {},
    "shine": {},
}
ROWS = (
    *(("train", size, weights) for weights in WEIGHTS for size in SIZES),
    *(("infer", size, "trained") for size in ("one", "usual", "large")),
    *((interface, "usual", "trained") for interface in ("second", *MODES)),
)
NEW_GRAPH_ROWS = tuple(("new-graph", size, "trained") for size in SIZES)
COMPILED_ROWS = (("compiled", "usual", "trained"),)
# With `compile=True` the other families run as they do without it.
COMPILED = (
    "deltadeq",
    "fno_deq",
    "get",
    "homotopy_deq",
    "mdeq_vision",
    "mondeq",
    "nemon",
    "pcdeq",
    "silva_image_layer",
)
_TRAINING = ("train", "new-graph", "compiled")
_SOLVERS = ("picard", "broyden")  # Under a gradient mode.
_SLOW_MS = 500  # A peer that takes longer at the usual size is spared the large one.


class Bench:
    """The rows of one case."""

    def __init__(self, case):
        self.case = case
        self.measured = {}  # The rows of the usual size.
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

    def _stepper(self, interface, model, call, batch, names, layout=None):
        """A function that gives the output, and the gradients of the named weights."""
        fixed = _in_layout(batch, layout)
        model.train(interface != "infer")
        if interface == "infer":
            return torch.no_grad()(lambda: (call(model, fixed), {}))
        weights = [model.get_parameter(name) for name in names]

        def step():
            given = _in_layout(_with_new_graph(batch), layout) if interface == "new-graph" else fixed
            output, loss = self._loss(call, model, given)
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
        elif interface == "compiled":
            model.config = replace(model.config, compile=True)
        return self._stepper(interface, model, self.case.call, batch, dict(model.named_parameters()))

    def _peer(self, interface, model, batch, setting):
        case, options = self.case, dict(setting.options)
        if setting.solver:
            options["config"] = setting.config(int(not case.coupled), case.budget, **MODES.get(interface, {}))
        peer = case.peer(load_peer("silva_networks"), model, **options).to(measure.device)
        peer.load_state_dict(case.weights(model.state_dict()), strict=False)
        names = case.weights(dict(model.named_parameters()))
        return self._stepper(interface, peer, case.peer_call or case.call, batch, names, setting.layout)

    def _key(self, *words):
        return "/".join((self.case.name, *words))

    def _by_name(self, interface):
        """Every setting that a row of this interface may have stored."""
        settings = self.case.settings
        if interface in MODES:
            settings = [
                replace(s, backward=interface, solver=solver) for s in settings for solver in _SOLVERS
            ]
        elif interface == "infer":
            settings = [replace(s, backward="unrolled") for s in settings]
        return {str(setting): setting for setting in settings}

    def _finalists(self, interface, weights):
        """The peer's best settings at the usual size, and the best one's time in milliseconds."""
        row = self.measured.get((interface, weights))
        row = row or store.earlier.get(self._key(interface, "usual", weights))
        row = row or self.row(interface, "usual", weights)
        names = [nominal_setting(row), row["setting"]] if "setting" in row else []
        offered = self._by_name(interface)
        return [offered[name] for name, _ in map(split, names) if name in offered], row.get("peer_ms", inf)

    def _settings(self, interface, size, weights):
        """The small and usual training steps search them all. Other rows build on what those found."""
        settings = self.case.settings
        if size == "large":
            finalists, milliseconds = self._finalists(interface, weights)
            sparse = [s for s in finalists if s.layout != "dense"] or settings[:6]
            settings = sparse if milliseconds < _SLOW_MS else ()
        elif interface == "compiled":
            settings = self._finalists("train", weights)[0]
        elif interface in MODES:
            solvers = ["broyden"] if interface == "shine" else _SOLVERS
            best = [s for s in self._finalists("train", weights)[0][:1] if s.solver]
            settings = [replace(s, backward=interface, solver=solver) for s in best for solver in solvers]
        elif interface not in _TRAINING:
            chosen = [(s.options, s.layout) for s in self._finalists("train", weights)[0]]
            settings = [s for s in settings if (s.options, s.layout) in chosen or not s.solver]
        if interface == "infer":
            settings = [replace(s, backward="unrolled") for s in settings]
        return list(dict.fromkeys(map(str, settings)))

    def row(self, interface, size, weights):
        case = self.case
        model = getattr(self, weights)
        if interface in MODES and not hasattr(model, "config"):
            return None
        batch = self.batch(size)
        ours = self.ours(interface, model, batch)
        extras = {"compile_seconds": compile_seconds(ours)} if interface == "compiled" else {}
        error_of = self._judge(interface, size, weights)
        offered = self._by_name(interface)

        def prepare(name, tol=TOL):
            return self._peer(interface, model, batch, replace(offered[name], tol=tol))

        row, _ = contest(
            self._key(interface, size, weights),
            ours,
            error_of(self._as_peer(ours())),
            self._settings(interface, size, weights),
            prepare,
            error_of,
            bool(case.settings[0].solver),
            case.allowed,
            patience=10 if size == "large" else 2.5,
            budget=0.2 if interface in _TRAINING else 0.1,
        )
        if interface == "train" and size != "small":
            extras["mb"] = peak_megabytes(ours)
        if size == "usual":
            self.measured[interface, weights] = row
        return row | extras | {"size": f"{self.count(size)} {case.unit}"}

    def _truth(self, interface, size, weights):
        model = copy.deepcopy(getattr(self, weights)).double()
        output, gradients = self._as_peer(self.ours(interface, model, in_float64(self.batch(size)))())
        return output.detach(), gradients

    def _judge(self, interface, size, weights):
        """The error from our own model in float64. An approximate gradient depends on how each library
        splits the map, so there only the outputs are held equal."""
        exact = interface if interface in ("infer", "second") else "train"
        output, gradients = self.truth(exact, size, weights)
        approximate = interface in MODES and interface != "unrolled"
        return errors_from((output, {} if approximate else gradients), self.case.slack)

    def _as_peer(self, result):
        output, gradients = result
        return output, gradients and self.case.weights(gradients)


def _with_new_graph(batch):
    """The same graph in another tensor, as a loader gives it, which no cache has met."""
    x, graph = batch.inputs
    return batch._replace(inputs=(x, graph.clone()))


def _in_layout(batch, layout):
    if layout is None:
        return batch
    x, graph = batch.inputs
    convert = {"coo": graph.coalesce, "csr": graph.to_sparse_csr, "dense": graph.to_dense}
    return batch._replace(inputs=(x, convert[layout]()))


def jobs():
    if missing := set(available_silva_families()) - {find_family(case.name).key for case in CASES}:
        raise LookupError(f"cases.py has no case for {', '.join(sorted(missing))}.")
    for case in CASES:
        bench = Bench(case)
        rows = ROWS + NEW_GRAPH_ROWS * (case.unit == "nodes") + COMPILED_ROWS * (case.name in COMPILED)
        yield {f"{case.name}/{'/'.join(row)}": partial(bench.row, *row) for row in rows}
