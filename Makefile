# Every target sets up its environment by itself: .venv, with the versions in requirements-dev.txt, unless it says otherwise.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip
READY := .venv/.installed
OLDEST ?= .venv-oldest/$(call version_of,$(PYTHON))
# The versions in requirements-dev.txt have wheels for these Pythons. The package itself also runs on 3.10.
PYTHONS := 3.11 3.12 3.13 3.14
# For a sample of the manual. It needs no tinyscaler, which SuperSuit requires and which lacks wheels for some Pythons.
SUPERSUIT := --quiet --no-deps --constraint requirements-dev.txt supersuit

version_of = $(shell $(1) -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)
HAVE := $(call version_of,$(BIN)/python)
# A usable .venv stays, unless PYTHON names another version.
KEPT := $(if $(filter file,$(origin PYTHON)),$(filter $(PYTHONS),$(HAVE)))
WANTED := $(or $(KEPT),$(call version_of,$(PYTHON)),missing)
WRONG_PYTHON = The pinned versions need Python $(firstword $(PYTHONS)) to $(lastword $(PYTHONS)), and $(PYTHON) is $(WANTED). \
	Name another, as in `make test PYTHON=python3.12`. On 3.10, `make test-oldest` runs the tests

.PHONY: install format lint type test test-cuda test-quick test-oldest test-installs demo benchmark docs other-python

install: $(READY)

$(READY): pyproject.toml requirements-dev.txt $(if $(filter $(WANTED),$(HAVE)),,other-python)
	$(if $(filter $(PYTHONS),$(WANTED)),,$(error $(WRONG_PYTHON)))
	$(if $(filter $(WANTED),$(HAVE)),,$(PYTHON) -m venv --clear .venv)
	test -x $(BIN)/pip || $(BIN)/python -m ensurepip --default-pip
	$(PIP) install --quiet --constraint requirements-dev.txt --editable ".[dev]"
	$(PIP) install $(SUPERSUIT)
	touch $@

format: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

type: $(READY)
	$(BIN)/mypy

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal

test: $(READY)
	$(PYTEST)

test-cuda: $(READY)
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('This needs a GPU and a CUDA build of torch.')"
	TEST_CUDA=1 $(PYTEST) -k "cuda or tf32"

# The path from `env.step` to the loss, and the files that releases have saved.
test-quick: $(READY)
	$(PYTEST) tests/test_promises.py tests/test_layers.py tests/test_sequences.py tests/algorithms/test_ppo.py \
		tests/rollouts tests/training tests/policies tests/checkpoints/test_released_files.py tests/checkpoints/test_resuming.py

# The tests (or ARGS) on the oldest versions that pyproject.toml allows: make test-oldest PYTHON=python3.10
test-oldest:
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --constraint .ci/oldest.txt --editable ".[dev]"
	$(OLDEST)/bin/python -m pip install $(SUPERSUIT)
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest --quiet $(ARGS)

# Installs the last commit in temporary environments, from a wheel and from a git URL, and uses it there.
test-installs:
	$(PYTHON) .ci/installs.py

demo: $(READY)
	$(BIN)/python examples/demo.py

benchmark: $(READY)
	$(BIN)/python -m examples.benchmarks speed --results logs/benchmarks/$$(date +%s) $(ARGS)

docs: $(READY)
	$(BIN)/mkdocs build --strict
