# Each target sets up what it needs. Python 3.11+, pip and make are enough.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
JOBS ?= 3

.PHONY: demo test lint test-slow test-real test-live chaos conformance bench bench-cost

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/warmloop demo $(ARGS)

test: $(READY)
	$(BIN)/pytest -q -n $(JOBS) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-slow: $(READY)
	$(BIN)/pytest -q -s -m slow $(ARGS)

test-real: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[real]'
	$(BIN)/pytest -q -s -m real $(ARGS)

test-live: $(READY)
	$(BIN)/pytest -q -s -rs -m live $(ARGS)

chaos: $(READY)
	$(BIN)/python -m tests.chaos $(ARGS)

conformance: $(READY)
	$(BIN)/python -m tests.conformance "$(or $(RECORDINGS),$(error Name the file: make conformance RECORDINGS=path))"

bench: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-cost: $(READY)
	@$(BIN)/python -m benchmarks.cost "$(or $(TRACES),$(error Name the file: make bench-cost TRACES=path))"
