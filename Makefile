PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
ORT_VERSION := $(shell sed -n 's/^onnxruntime==//p' constraints.txt)

# The two wheels hold the same files, and pip puts the CPU one back whenever it installs this project.
define USE_GPU_WHEEL
$(BIN)/python -m pip uninstall --quiet --yes onnxruntime onnxruntime-gpu && \
	$(INSTALL) --no-warn-conflicts "onnxruntime-gpu[cuda,cudnn]==$(ORT_VERSION)"
endef
KEEP_GPU_WHEEL = @if [ -e .venv/.gpu ]; then $(USE_GPU_WHEEL); fi

.PHONY: run test test-slow lint install install-all install-vulkan install-gpu constraints

run: install
	$(BIN)/pipeline --multirun model=minilm engine=torch,onnxruntime

test: install
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: install-all install-vulkan
	$(BIN)/pytest -q -n 2 -m slow

lint: install-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.installed

install-all: .venv/.installed-all

install-vulkan: .venv/.installed-vulkan

install-gpu: install
	$(USE_GPU_WHEEL)
	@touch .venv/.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) --editable ".[dev]"
	$(KEEP_GPU_WHEEL)
	@touch $@

.venv/.installed-all: .venv/.installed
	$(INSTALL) --editable ".[dev,openvino,xla,benchmarks,browser]"
	$(KEEP_GPU_WHEEL)
	@touch $@

# From conda-forge, since Debian 12's software driver is too old for WebGPU and its loader cannot select an adapter.
.venv/.installed-vulkan: .venv/.installed
	$(if $(CONDA),,$(error This needs micromamba, mamba or conda on the PATH. Or see docs/devices.md))
	$(INSTALL) --editable ".[vulkan]"
	$(KEEP_GPU_WHEEL)
	rm -rf .venv/vulkan
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv/vulkan --override-channels --channel conda-forge \
		"libvulkan-loader>=1.4.357" "mesa-lavapipe>=25" > /dev/null
	mv .venv/vulkan/share/vulkan/icd.d/lvp_icd.*.json .venv/vulkan/lavapipe.json
	@touch $@

# Pins what .venv holds now. Local version tags such as +cpu are dropped, so the pins hold on any platform.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools \
		| sed 's/+.*//' > constraints.txt
