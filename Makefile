# Each target makes the environment that it needs. Choose another with `make test PYTHON=python3.12 VENV=.venv312`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo bench test test-all lint

demo: $(VENV)/.hub
	$(BIN)/tracedispatch demo $(ARGS)

bench: $(VENV)/.hub
	$(BIN)/tracedispatch bench $(ARGS)

# Most of the time goes to compiling tiny programs, which is a third quicker unoptimised. test-all optimises.
test: $(VENV)/.test
	XLA_FLAGS="--xla_backend_optimization_level=0 $$XLA_FLAGS" $(BIN)/pytest -n auto -m "not sweep" $(ARGS)

test-all: $(VENV)/.test
	$(BIN)/pytest -n auto $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed. Name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.hub $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
