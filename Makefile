PYTHON ?= python3
# `make demo TORCH=cpu` takes torch from PyTorch's index of that name, without CUDA's 3 GB.
TORCH =
TORCH_INDEX = https://download.pytorch.org/whl/$(TORCH)
# `make extras WITH=clients,onnx` installs only those extras of pyproject.toml.
WITH = test

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Every install and .ci/check_wheel.py share this folder, so the kernels are compiled once.
INSTALL := $(PIP) --config-settings build-dir=build --editable
# A process for each core, so each takes one thread. Work stealing keeps a file's tests together.
# The tests start hundreds of Pythons, which should not each compile quantkit's source.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest \
	--numprocesses auto --maxprocesses 8 --dist worksteal
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt kernels/cpu/CMakeLists.txt \
	$(wildcard kernels/cpu/*.cpp kernels/cpu/*.h kernels/cpu/isa/*.h)

.PHONY: demo test check lint test-wheel extras torch clean

demo: .venv/.installed
	rm -rf out/demo
	$(BIN)/quantkit quantize HuggingFaceTB/SmolLM2-135M-Instruct --samples 32 --seq-len 256 -o out/demo
	$(BIN)/quantkit generate out/demo "Why is the sky blue?" --chat --max-tokens 100 --temperature 0

test: lint
	$(PYTEST)

check: lint
	$(PYTEST) -m "not slow and not real"

lint: .venv/.with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

test-wheel: | $(BIN)/pip
	$(BIN)/python .ci/check_wheel.py $(if $(TORCH),--torch-index $(TORCH_INDEX))

extras: .venv/.with-$(WITH)

clean:
	rm -rf .venv build out

# Not bin/python, which a Python with no ensurepip leaves behind when it fails.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	"quantkit needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# That index lacks most other packages, so torch's dependencies come with quantkit's.
torch: | $(BIN)/pip
	$(if $(TORCH),$(PIP) --no-deps --index-url $(TORCH_INDEX) torch)

.venv/.installed: $(BUILD_INPUTS) | torch
	@echo "Installing into .venv and compiling the kernels. The first time takes a few minutes."
	$(INSTALL) .
	touch $@

# pip would only warn of an extra that does not exist.
.venv/.with-%: $(BUILD_INPUTS) | torch
	@$(BIN)/python -c 'import sys, tomllib; \
	known = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
	sys.exit(not set("$*".split(",")) <= set(known) and "WITH takes any of: " + ",".join(known))'
	$(INSTALL) ".[$*]"
	touch $@ .venv/.installed
