PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
# The oldest and the newest release that pyproject.toml allows.
TORCHES ?= 2.11.0 2.14.1
ENGINE_TESTS := tests/solvers tests/torch_internals tests/diagnostics/test_radius.py \
	$(addprefix tests/compatibility/test_,transforms.py training_tools.py)

.PHONY: demo test thorough slow versions compatibility lint docs bench

demo: .venv/train.installed
	$(BIN)/silva train digits

test: .venv/dev.installed
	$(BIN)/pytest -q -n 2 --dist worksteal --device $(DEVICE)

# Each hook, subclass, pruning and parametrisation on each submodule of each family. `test` tries a sample.
thorough: .venv/dev.installed
	$(BIN)/pytest -q -n 2 --dist worksteal --thorough tests/families/test_contract.py -k no_change

# The tests that `test` leaves out: torch.compile, torch.export and ONNX on each family.
slow: .venv/dev.installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow tests/compatibility

# The engine's tests on each of TORCHES, in an environment of its own.
versions: $(TORCHES:%=.venvs/torch-%/installed)
	set -e; for version in $(TORCHES); do \
		.venvs/torch-$$version/bin/python -m pytest -q -n 2 --dist worksteal $(ENGINE_TESTS) \
			"tests/compatibility/test_export.py::test_an_exported_program_solves_what_the_layer_solves" \
			"tests/compatibility/test_table.py::test_the_table_is_true[DEQLayer-compile]"; \
		.venvs/torch-$$version/bin/python -m pytest -q -m slow tests/compatibility/test_compiled_steps.py -k "hook or module or large"; \
	done

# Every PyTorch feature on every family, which rewrites the table in docs/pytorch.md.
compatibility: .venv/dev.installed
	PYTHONPATH=tests $(BIN)/python -m compatibility.table

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# BENCH="maps mondeq/train" runs only those rows, and BENCH=extra the extras.
bench: .venv/dev.installed .peers/installed
	$(BIN)/python benchmarks/run.py --device $(DEVICE) $(BENCH)

docs: $(patsubst docs/%.py,build/%.md,$(wildcard docs/labs/*.py)) .venv/docs.installed
	$(BIN)/mkdocs build --strict

build/labs/%.md: docs/labs/%.py | .venv/docs.installed
	mkdir -p $(@D)
	$(BIN)/jupytext --quiet --output $(@D)/$*.ipynb $<
	$(BIN)/jupyter-nbconvert --log-level WARN --KernelManager.transport_encryption=auto \
		--execute --to markdown $(@D)/$*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

.venvs/torch-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable . torch==$* hypothesis pytest pytest-xdist scipy
	touch $@

# Apart from the environment, because silva-networks has our import name.
.peers/installed: benchmarks/peers.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .peers --requirement $<
	touch $@
