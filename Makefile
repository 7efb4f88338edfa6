# Every target sets up what it needs, in $(VENV). Choose the interpreter with `make test PYTHON=python3.12`.
# With LOWEST=1, every dependency is at the lowest version that pyproject.toml declares. That takes Python 3.11.
# TESTS=tests/core runs only some of the tests.
PYTHON ?= python3
VENV ?= .venv$(if $(LOWEST),-lowest)
BIN := $(VENV)/bin
PINS := $(if $(LOWEST),$(VENV)/lowest.txt)
INSTALL := $(BIN)/python -m pip install -q --no-compile $(PINS:%=-c %)

.PHONY: demo test studies lint docs notebooks package benchmarks calibration
.DELETE_ON_ERROR:

demo: $(VENV)/.base
	$(BIN)/python -m bise_ppl.demo

# Half of the tests' time is compiling. So XLA optimises less, and the workers share JAX's compilation cache,
# which also serves the next run. The notebooks and the demo run at the defaults.
PYTEST = OPENBLAS_NUM_THREADS=1 XLA_FLAGS="--xla_backend_optimization_level=1 $$XLA_FLAGS" \
	JAX_COMPILATION_CACHE_DIR="$(abspath $(VENV))/jax-cache" JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 \
	$(BIN)/python -m pytest -n 2 --dist worksteal

test: $(VENV)/.test
	$(PYTEST) -m "not study" $(TESTS)

studies: $(VENV)/.test
	$(PYTEST) -m study $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/sphinx-build -q -W --keep-going docs docs/_build

# The last notebooks are the longest, so they start first.
notebooks: $(VENV)/.dev
	ls -r notebooks/*.ipynb | PATH="$(abspath $(BIN)):$$PATH" xargs -n 1 -P 2 jupyter-execute --timeout=600

package: $(VENV)/.dev
	.ci/package $(BIN)/python

benchmarks: $(VENV)/.test
	$(BIN)/python -m benchmarks

calibration: $(VENV)/.test
	$(BIN)/python -m benchmarks.calibration

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/lowest.txt: pyproject.toml .ci/lowest | $(BIN)/python
	$(BIN)/python .ci/lowest > $@

$(VENV)/.base: pyproject.toml $(PINS) | $(BIN)/python
	$(INSTALL) -e .
	touch $@

# The extra `dev` includes `test`.
$(VENV)/.test $(VENV)/.dev: $(VENV)/.%: pyproject.toml $(PINS) | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	touch $@ $(VENV)/.test
