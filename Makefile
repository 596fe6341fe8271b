# Every target sets up what it needs in $(VENV). Pass PYTHON=... to choose the interpreter.
VENV ?= .venv
# Extra requirements for the test environment, such as version pins.
PINS ?=
# Arguments for pytest, such as the files to run. By default, everything.
TESTS ?=
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check
# The extra that suits the NVIDIA driver, or nothing without a GPU. CUDA 13 needs version 580, and CUDA 12 needs 525.
CUDA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | \
	awk -F. 'NR == 1 && /^[0-9]+\./ && $$1 >= 525 { print ($$1 >= 580 ? "cuda" : "cuda12") }')

.PHONY: demo test lint bench api notebooks

demo: $(VENV)/installed
	$(BIN)/jaxembed demo

# Tests marked `gpu` time kernels and fill the card, so they run alone.
test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(if $(CUDA),-m "not gpu") $(TESTS)
	$(if $(CUDA),$(BIN)/python -m pytest -q -m gpu $(TESTS))

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks

api: $(VENV)/installed
	$(BIN)/python scripts/write_api.py

notebooks: $(VENV)/installed-dev
	$(BIN)/python scripts/run_notebooks.py

$(VENV)/created:
	python=$$(PYTHON="$(PYTHON)" sh scripts/find-python.sh) && "$$python" -m venv $(VENV)
	touch $@

$(VENV)/installed: pyproject.toml $(VENV)/created
	@echo "Installing jaxembed into $(VENV) with the $(or $(CUDA),cpu) extra; this takes a minute the first time."
	$(PIP) -e ".[$(or $(CUDA),cpu)]"
	touch $@

# Parts of jax[cuda13] let the tests compile kernels with no GPU. The compiler lies where JAX does not look.
# JAX would prefer CUDA 13's plugin to CUDA 12's, so the `cuda12` extra gets neither.
$(VENV)/installed-dev: pyproject.toml $(VENV)/created
	$(PIP) -e ".[dev$(CUDA:%=,%)]" $(PINS)
	if [ "$$(uname)" = Linux ] && [ "$(CUDA)" != cuda12 ]; then \
		version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
		$(PIP) --no-deps jax-cuda13-plugin==$$version && \
		$(PIP) --no-deps --upgrade --target $(VENV)/cuda-compiler \
			jax-cuda13-pjrt==$$version "nvidia-cuda-nvcc==13.*" "nvidia-nvvm==13.*"; \
	fi
	touch $@
