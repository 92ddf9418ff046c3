PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# A process for each core, so each takes one thread. Work stealing keeps a file's tests together.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard kernels/cpu/*.cpp kernels/cpu/*.h kernels/cpu/isa/*.h)

.PHONY: demo test check lint test-wheel extras clean

demo: .venv/.installed
	rm -rf out/demo
	$(BIN)/quantkit quantize HuggingFaceTB/SmolLM2-135M-Instruct --samples 32 --seq-len 256 -o out/demo
	$(BIN)/quantkit generate out/demo "Why is the sky blue?" --chat --max-tokens 100 --temperature 0

test: lint
	$(PYTEST)

check: lint
	$(PYTEST) -m "not slow and not real"

lint: extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

test-wheel: | $(BIN)/pip
	$(BIN)/python .ci/check_wheel.py

extras: .venv/.test-tools

clean:
	rm -rf .venv out

# Not bin/python, which a Python with no ensurepip leaves behind when it fails.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	"quantkit needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing into .venv and compiling the kernels. The first time takes a few minutes."
	$(PIP) --editable .
	touch $@

.venv/.test-tools: $(BUILD_INPUTS) | $(BIN)/pip
	$(PIP) --editable ".[test]"
	touch $@ .venv/.installed
