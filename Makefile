PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadgroup

.PHONY: demo test test-neural lint bench bench-grid require-python

demo: .venv/has-core
	$(BIN)/betahat ols "price ~ engine_size + horsepower + width" examples/cars.csv
	$(BIN)/betahat check "price ~ engine_size + horsepower + width" examples/cars.csv --report price.html

test: .venv/has-test
	$(PYTEST) -m "not neural"

# PyTorch takes over 5 GB on Linux, so only this target installs it.
test-neural: .venv/has-test .venv/has-neural
	$(PYTEST) -m neural

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Peers with no build for our Python install themselves in .venv-peers, on first use.
bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ONLY)

bench-grid: .venv/has-bench .venv/has-neural
	$(BIN)/python -m benchmarks.grid $(ONLY) >grid.csv

# An existing .venv is checked in place of $(PYTHON), since an earlier release may have made it.
require-python:
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) -c 'import sys; sys.exit(sys.version_info < (3, 15))' \
		|| { echo "betahat requires Python 3.15 or later. Install it, delete any .venv, and run: make $(MAKECMDGOALS) PYTHON=python3.15" >&2; exit 1; }

$(BIN)/python: | require-python
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e "$(if $(filter core,$*),.,.[$*])"
	touch $@
