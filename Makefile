# Each target sets up what it needs, in .venv and build/. docs/install.md has the options.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
RELEASE_ARCHS ?= 80 87 89 90a 100f 110f 120f 120ptx
export MODEL PROMPT

BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip --disable-pip-version-check
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

# One build folder serves the Python package and the C++ tests, so the kernels compile once.
INSTALL := $(PIP) install --no-build-isolation --config-settings=build-dir="$(BUILD)/release" \
	--editable '.[transformers]'
BUILDING := echo "Building Thrud. With CUDA, the first build takes some minutes."
SANITIZERS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all

.PHONY: demo test test-cpp test-python lint sanitize install install-for-tests venv compiler \
	release clean

demo: install
	"$(BIN)/thrud" generate "$$MODEL" "$$PROMPT" --kv fp6

install: venv
	@$(BUILDING)
	$(INSTALL)

install-for-tests: venv
	@$(BUILDING)
	$(INSTALL) --quiet --group test --config-settings=cmake.define.THRUD_BUILD_TESTS=ON

test: test-cpp test-python

test-cpp: install-for-tests
	"$(BIN)/ctest" --test-dir "$(BUILD)/release" --parallel 2 --output-on-failure
	@awk '/ Test: /{name = $$3} /^\[  (PASSED|SKIPPED) +\] [0-9]/{print name, $$0}' \
		"$(BUILD)/release/Testing/Temporary/LastTest.log"

# Two workers, whose idle threads must not spin.
test-python: install-for-tests
	OMP_WAIT_POLICY=passive "$(BIN)/python" -m pytest --numprocesses 2 --dist loadfile --durations 15

sanitize: venv
	"$(BIN)/cmake" -S . -B "$(BUILD)/sanitize" -G Ninja -DTHRUD_BUILD_TESTS=ON \
		-DTHRUD_CUDA_ARCHS=none -DCMAKE_BUILD_TYPE=None \
		-DCMAKE_C_FLAGS="$(SANITIZERS)" -DCMAKE_CXX_FLAGS="$(SANITIZERS)"
	"$(BIN)/cmake" --build "$(BUILD)/sanitize"
	THRUD_TEST_PERCENT=30 "$(BIN)/ctest" --test-dir "$(BUILD)/sanitize" --parallel 2 \
		--output-on-failure

# mypy reads the types of the packages that Thrud imports.
lint: install-for-tests
	$(PIP) install --quiet --group lint
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	.ci/lint-cpp "$(BUILD)/lint"

# One wheel for every known GPU. It needs CUDA 13, which is the first to know Thor as sm_110.
release: venv
	THRUD_CUDA_ARCHS="$(RELEASE_ARCHS)" $(PIP) wheel --no-build-isolation --no-deps --wheel-dir dist \
		--config-settings=cmake.define.THRUD_CUDA_FORBID_SPILLS=ON \
		--config-settings=build-dir="$(BUILD)/wheel" .

venv: compiler $(VENV)/ready

$(VENV)/ready: pyproject.toml
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || { \
		echo "Thrud needs Python 3.10 or later. Name one with: make PYTHON=python3.12" >&2; exit 1; }
	@test -x "$(BIN)/pip" || "$(PYTHON)" -m venv "$(VENV)" || { \
		echo "Python's venv module is missing. On Debian or Ubuntu: apt install python3-venv" >&2; exit 1; }
	$(PIP) install --quiet 'pip>=25.1'
	$(PIP) install --quiet --group build
	@touch "$@"

compiler:
	@printf '#include <span>\n#include <omp.h>\nstd::span<int> x;\n' | \
		$(CXX) -std=c++20 -fopenmp -fsyntax-only -x c++ - || { \
		echo "Thrud needs a C++20 compiler with OpenMP. On Debian or Ubuntu: apt install g++" >&2; exit 1; }

clean:
	rm -rf "$(BUILD)"
