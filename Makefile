MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
PYTHON ?= python3
MARKS = not slow

BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --constraint constraints.txt
# Apart, so that `make --jobs 2 install` compiles the C++ while pip fetches and unpacks the rest.
INSTALLED := .venv/.dependencies .venv/.package
FLASHINFER := .venv/.flashinfer
NATIVE := CMakeLists.txt $(wildcard kernels/cpu/csrc/*)

.PHONY: serve test test-all bench bench-gpu lint format install clean

serve: $(INSTALLED)
	$(BIN)/spillgate serve "$(MODEL)" $(ARGS)

# Most tests keep one core busy and some wait, so three files run at a time, in an order that begins with the longest.
# Their idle OpenMP threads must sleep, and not spin, and the processes that they start must find bytecode.
test: $(INSTALLED) $(FLASHINFER)
	OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= \
		$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "$(MARKS)" $(ARGS)

test-all: MARKS =
test-all: test

# Runs from the checkout on whichever Python has a CUDA torch, so nothing is built or downloaded.
bench-gpu: build/typing/spillgate
	PYTHONPATH=build/typing $(PYTHON) tests/benchmarks/gpu_speed.py $(ARGS)

# One of the scripts in tests/benchmarks, as in `make bench NAME=soak`.
bench: $(INSTALLED)
	PYTHONPATH=tests/support $(BIN)/python tests/benchmarks/$(NAME).py $(ARGS)

# With -S, the editable install's import hook does not hide build/typing.
lint: $(INSTALLED) build/typing/spillgate
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH="build/typing$$($(BIN)/python -c 'import sys; print(*sys.path, sep=":")')" $(BIN)/python -S $(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

install: $(INSTALLED)

clean:
	rm -rf .venv build dist

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.builders: constraints.txt | $(BIN)/pip
	$(PIP_INSTALL) scikit-build-core nanobind cmake ninja
	touch $@

.venv/.dependencies: pyproject.toml .venv/.builders
	$(BIN)/python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
		print(*project["dependencies"], *project["optional-dependencies"]["dev"], sep="\n")' <$< >.venv/requirements.txt
	$(PIP_INSTALL) --requirement .venv/requirements.txt
	touch $@

.venv/.package: pyproject.toml .venv/.builders $(NATIVE)
	PATH="$(abspath $(BIN)):$$PATH" $(PIP_INSTALL) --no-deps --no-build-isolation --editable .
	touch $@

$(FLASHINFER): requirements-flashinfer.txt | $(INSTALLED)
	if [ "$$(uname)" = Linux ]; then $(BIN)/pip install --no-deps --no-compile --requirement $<; fi
	touch $@

# The checkers and the benchmark need the package in its installed shape.
build/typing/spillgate: library/spillgate
	rm -rf $@ && mkdir -p $@
	ln -s $(addprefix ../../../,server engine kernels $(filter-out %__pycache__,$(wildcard $</*))) $@
