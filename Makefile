# Every target sets up .venv by itself, with the versions in requirements-dev.txt.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install format lint type test demo benchmark docs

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

demo: $(READY)
	$(BIN)/python examples/demo.py

benchmark: $(READY)
	$(BIN)/python examples/benchmarks/speed.py $(ARGS)

docs: $(READY)
	$(BIN)/mkdocs build --strict
