# Everything here installs into .venv, with an MPI of its own: only Python 3.11+ and make are needed.
PYTHON ?= python3
BIN := .venv/bin

PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
NO_RANKS := not ranks and not install

.PHONY: demo quick test lint bytecode

demo: .venv/demo.stamp
	$(BIN)/mpiexec -n 4 $(BIN)/topodiag bisection --agg-iters 8 --transport mpi

quick: bytecode
	$(PARALLEL) -m "$(NO_RANKS) and not browser and not slow" $(ARGS)

# Tests that measure a speed have the machine to themselves.
test: bytecode
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(PARALLEL) -m "($(NO_RANKS)) or untimed"
	$(BIN)/pytest -m "not (($(NO_RANKS)) or untimed)"
endif

# Where Python is told to write no bytecode, every rank of every test would compile the package again.
bytecode: .venv/dev.stamp
	$(BIN)/python -m compileall -q topodiag

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[mpich]'
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[mpich,dev]'
	touch $@
