MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
PYTHON ?= python3

BIN := .venv/bin
INSTALLED := .venv/.installed
NATIVE := CMakeLists.txt $(wildcard kernels/cpu/csrc/*)

.PHONY: serve test lint format install clean

serve: $(INSTALLED)
	$(BIN)/spillgate serve "$(MODEL)" $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest $(ARGS)

lint: $(INSTALLED) build/typing/spillgate
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=build/typing $(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

install: $(INSTALLED)

clean:
	rm -rf .venv build dist

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt scikit-build-core nanobind cmake ninja
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --constraint constraints.txt --no-build-isolation --editable '.[dev]'
	touch $@

# The checkers need the three folders in their installed shape.
build/typing/spillgate:
	mkdir -p $@
	ln -s ../../../server ../../../engine ../../../kernels $@
