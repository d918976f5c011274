# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_PYTHON ?= python3.11
# Arguments for the target's command: make run ARGS=--recipe=gan
ARGS ?=

.PHONY: run test test-all lint bench oldest

run: $(VENV)/installed
	$(BIN)/python launch/run.py --flagfile=launch/digits.flags $(ARGS)

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest $(ARGS)

test-all: $(VENV)/installed-dev
	$(BIN)/python -m pytest --exhaustive $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-dev .venv-peer/installed
	$(BIN)/python -m benchmarks $(ARGS)

oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest $(ARGS)

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# Model Garden needs Keras 2, so it lives apart. Its trainer uses none of its other dependencies.
.venv-peer/installed:
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python -m pip install --quiet tensorflow==2.22.0 tf-keras==2.22.0 gin-config pyyaml
	.venv-peer/bin/python -m pip install --quiet --no-deps tf-models-official==2.20.0
	touch $@

.venv-oldest/installed: pyproject.toml tests/oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint tests/oldest.txt --editable '.[dev]'
	touch $@
