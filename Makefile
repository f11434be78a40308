PYTHON ?= python3
BIN := .venv/bin

.PHONY: benchmark demo docs test lint

demo: .venv/has-core
	$(BIN)/fastirl demo bus

test: .venv/has-test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto

# All suites, or some: make benchmark SUITES="peers shapes"
benchmark: .venv/has-dev
	$(BIN)/python -m benchmarks $(SUITES)

docs: .venv/has-docs
	PATH=$(BIN):$$PATH $(BIN)/zensical build --strict

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ty check
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
