# Every target sets up its environment by itself: .venv, with the versions in requirements-dev.txt, unless it says otherwise.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
OLDEST ?= .venv-oldest

.PHONY: install format lint type test test-oldest test-installs demo benchmark docs

install: $(READY)

$(READY): pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt --editable ".[dev]"
	touch $@

format: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

type: $(READY)
	$(BIN)/mypy

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4

# The tests (or ARGS) on the oldest versions that pyproject.toml allows: make test-oldest PYTHON=python3.10
test-oldest:
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --constraint .ci/oldest.txt --editable ".[dev]"
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest --quiet $(ARGS)

# Installs the last commit in temporary environments, from a wheel and from a git URL, and uses it there.
test-installs:
	$(PYTHON) .ci/installs.py

demo: $(READY)
	$(BIN)/python examples/demo.py

benchmark: $(READY)
	$(BIN)/python examples/benchmarks/speed.py $(ARGS)

docs: $(READY)
	$(BIN)/mkdocs build --strict
