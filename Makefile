PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard kernels/cpu/*.cpp kernels/cpu/*.h)

.PHONY: demo test lint clean

demo: .venv/.installed
	rm -rf out/demo
	$(BIN)/quantkit quantize HuggingFaceTB/SmolLM2-135M-Instruct --samples 32 --seq-len 256 -o out/demo
	$(BIN)/quantkit generate out/demo "Why is the sky blue?" --chat --max-tokens 100 --temperature 0

test: lint
	$(BIN)/pytest

lint: .venv/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

clean:
	rm -rf .venv out

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/.test-tools: $(BUILD_INPUTS) | $(BIN)/python
	$(PIP) --editable ".[test]"
	touch $@ .venv/.installed
