# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TEST_PROCESSES ?= 2

export PATH := $(abspath $(VENV))/bin:$(PATH)
PIP := $(VENV)/bin/python -m pip install --quiet
NATIVE := $(shell find csrc -name '*.cpp' -o -name '*.h')

.PHONY: demo test lint format bench

demo: $(VENV)/.models $(VENV)/.built
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/.test $(VENV)/.built
	OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest -q --numprocesses=$(TEST_PROCESSES) $(PYTEST_ARGS)

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.lint
	$(VENV)/bin/ruff format .
	$(VENV)/bin/ruff check --fix .
	$(VENV)/bin/clang-format -i $(NATIVE)

bench: $(VENV)/.peers $(VENV)/.built
	$(VENV)/bin/python -m fusedformer bench --no-models --json benchmarks/results/ops.json
	for suite in inference training layers attention_memory report; do \
		$(VENV)/bin/python benchmarks/$$suite.py || exit; done

# The build uses the environment's own torch, so that pip does not download a second one.
$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "setuptools>=77" cmake ninja pybind11 torch
	touch $@

$(VENV)/.built: $(VENV)/.tools $(NATIVE) CMakeLists.txt setup.py
	$(PIP) --no-build-isolation --editable .
	touch $@

# Installing an extra builds the extension too.
$(addprefix $(VENV)/.,models test lint peers): $(VENV)/.%: $(VENV)/.tools pyproject.toml
	$(PIP) --no-build-isolation --editable ".[$*]"
	touch $@ $(VENV)/.built
