PYTHON ?= python3
BIN := .venv/bin
# Most installed modules are never imported, and the others are compiled on first use.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs lint pytest test test-all

demo: .venv/.demo
	$(BIN)/everlearn train demo --out runs/demo

docs: .venv/.test
	$(BIN)/python docs/generate_api.py

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

pytest: .venv/.test
	$(BIN)/pytest -n auto --dist worksteal $(PYTEST_FLAGS)

# mypy uses one core, so it runs beside the tests.
test: .venv/.test
	$(MAKE) -j2 lint pytest PYTEST_FLAGS=--quick

test-all: .venv/.test
	$(MAKE) -j2 lint pytest

# The figures in docs/ were measured with this release of torch.
.venv/.torch:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	touch $@

.venv/.demo: .venv/.torch pyproject.toml
	$(INSTALL) --editable .
	touch $@

.venv/.test: .venv/.torch pyproject.toml
	$(INSTALL) --editable '.[dev]'
	touch $@
