# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_PYTHON ?= python3.11
# Arguments for the target's command: make run ARGS=--recipe=gan
ARGS ?=
# "yes" where NVIDIA's driver is installed. `make run GPU=` leaves out CUDA's libraries.
GPU ?= $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo yes)
# The suite brings its own devices, virtual CPUs and null GPUs, so it hides the real ones.
PYTEST := CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest

.PHONY: run test test-all test-gpu lint bench oldest

run: $(VENV)/installed $(if $(GPU),$(VENV)/installed-gpu)
	$(BIN)/python launch/run.py --flagfile=launch/digits.flags $(ARGS)

test: $(VENV)/installed-dev
	$(PYTEST) $(ARGS)

# One process aborts after some 200 XLA tests, probably at Linux's limit on memory mappings.
test-all: $(VENV)/installed-dev .venv-peft/installed
ifeq ($(ARGS),)
	find tests -name 'test_*.py' | sort | xargs -n 4 env $(PYTEST) --exhaustive
else
	$(PYTEST) --exhaustive $(ARGS)
endif

test-gpu: $(VENV)/installed-dev $(VENV)/installed-gpu
	$(BIN)/python -m pytest --real-gpus $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-dev .venv-peer/installed
	$(BIN)/python -m benchmarks $(ARGS)

oldest: .venv-oldest/installed
	CUDA_VISIBLE_DEVICES= .venv-oldest/bin/python -m pytest $(ARGS)

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/installed-gpu: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable '.[gpu]'
	touch $@

# Model Garden needs Keras 2, so it lives apart. Its trainer uses none of its other dependencies.
.venv-peer/installed: Makefile
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python -m pip install --quiet tensorflow==2.22.0 tf-keras==2.22.0 gin-config pyyaml lazy-loader
	.venv-peer/bin/python -m pip install --quiet --no-deps tf-models-official==2.20.0
	touch $@

# PEFT and transformers give the tests of adapters their expected values. They need PyTorch.
.venv-peft/installed:
	$(PYTHON) -m venv .venv-peft
	.venv-peft/bin/python -m pip install --quiet torch==2.13.0
	.venv-peft/bin/python -m pip install --quiet transformers==5.27.1 peft==0.22.0
	touch $@

.venv-oldest/installed: pyproject.toml tests/oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint tests/oldest.txt --editable '.[dev]'
	touch $@
