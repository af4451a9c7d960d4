# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TEST_PROCESSES ?= 2

export PATH := $(abspath $(VENV))/bin:$(PATH)
export FUSEDFORMER_BUILD_FOLDER := $(abspath $(VENV))/build
export CUTLASS_ROOT := $(abspath $(VENV))/cutlass/cutlass_library/source
# The calibration of a peer would otherwise send usage statistics.
export NNCF_CI := 1
PIP := $(VENV)/bin/python -m pip install --quiet
PYTEST := OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest -q --dist=worksteal \
	--numprocesses=$(TEST_PROCESSES)
sources_in = $(shell find $(1) -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
NATIVE := $(call sources_in,csrc tests/cross tests/emulator)
EMULATOR := build/emulator
SANITIZED := build/sanitized
# AddressSanitizer must be loaded before Python.
WITH_SANITIZERS = ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)"

.PHONY: demo test test-quick test-host test-emulated test-exhaustive test-sanitized test-oldest \
	emulator lint format bench

demo: $(VENV)/.models $(VENV)/.built
	$(VENV)/bin/python examples/demo.py

test: test-host $(if $(shell command -v nvcc),test-emulated)

test-host: $(VENV)/.test $(VENV)/.built
	$(PYTEST) $(PYTEST_ARGS)

# The CPU's best kernels and the small models, without compilers or further processes.
SLOW := triton or baseline or reference or torch-cpu or gpu or compil or export or distributed \
	or architectures or pool or outlives or losses
test-quick: $(VENV)/.test $(VENV)/.built
	$(PYTEST) tests/ops tests/nn tests/models -m "not (pretrained or large or heavy)" \
		-k "not ($(SLOW))" $(PYTEST_ARGS)

# What does not fit CI's time. Run it after changing Triton's kernels or their tiles.
test-exhaustive: $(VENV)/.test $(VENV)/.built
	$(PYTEST) -m exhaustive $(PYTEST_ARGS)

# The CUDA kernels on the host, under the sanitizers.
test-emulated: $(VENV)/.test $(VENV)/.built emulator
	FUSEDFORMER_EMULATOR=$(abspath $(EMULATOR))/libemulator.so $(WITH_SANITIZERS) \
		$(PYTEST) --capture=sys $(PYTEST_ARGS)

emulator: $(VENV)/.tools
	cmake -G Ninja -S tests/emulator -B $(EMULATOR) --no-warn-unused-cli $(CMAKE_ARGS) \
		-DTORCH_ROOT=$$($(VENV)/bin/python -c 'import torch; print(*torch.__path__)')
	cmake --build $(EMULATOR)

# The CPU kernels, in a second build, under the sanitizers.
test-sanitized: $(VENV)/.test
	FUSEDFORMER_BUILD_FOLDER=$(abspath $(SANITIZED))/cmake \
		CMAKE_ARGS="-DFUSEDFORMER_CUDA=OFF -DFUSEDFORMER_SANITIZE=ON" \
		$(PIP) --no-build-isolation --no-deps --upgrade --target $(SANITIZED)/site .
	PYTHONPATH=$(SANITIZED)/site $(WITH_SANITIZERS) $(PYTEST) --capture=sys tests/ops tests/nn \
		-m "not (large or heavy)" -k "cpu- and not bits" $(PYTEST_ARGS)

# The newer hub's pytest plugin would not load beside the older hub.
test-oldest: $(VENV)/.test $(VENV)/.built build/oldest/.installed
	PYTHONPATH=build/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist \
		tests/models/test_families.py tests/models/test_graphs.py \
		-k "not (backend or compile)" $(PYTEST_ARGS)

build/oldest/.installed: $(VENV)/.tools pyproject.toml
	$(PIP) --upgrade --no-warn-conflicts --target $(@D) "transformers==5.17.*"
	touch $@

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	@$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.lint
	$(VENV)/bin/ruff format .
	$(VENV)/bin/ruff check --fix .
	@$(VENV)/bin/clang-format -i $(NATIVE)

bench: $(VENV)/.peers $(VENV)/.built
	$(VENV)/bin/python -m fusedformer bench --no-models --json benchmarks/results/ops.json
	for suite in inference training fine_tuning layers attention_memory tools families models sweep scaling \
		architectures int8 int8_accuracy generation; do \
		$(VENV)/bin/python -m benchmarks.cpu.$$suite || exit; done
	$(VENV)/bin/python -m benchmarks.cpu.launch_overhead $(if $(shell command -v nvcc),--emulator)
	$(VENV)/bin/python -m benchmarks.cpu.report

# The build uses the environment's own torch, so that pip does not download a second one.
# The emulator takes the instructions' layouts from CUTLASS's headers.
$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "setuptools>=77" cmake ninja pybind11 torch
	$(PIP) --no-deps --target $(VENV)/cutlass "nvidia-cutlass==4.2.*"
	touch $@

$(VENV)/.built: $(VENV)/.tools $(call sources_in,csrc) CMakeLists.txt $(wildcard cmake/*) setup.py
	$(PIP) --no-build-isolation --editable .
	touch $@

# Installing an extra builds the extension too.
$(addprefix $(VENV)/.,models test lint peers): $(VENV)/.%: $(VENV)/.tools pyproject.toml
	$(PIP) --no-build-isolation --editable ".[$*]"
	touch $@ $(VENV)/.built
