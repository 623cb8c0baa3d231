PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test test-slow lint install install-all constraints

run: install
	$(BIN)/pipeline --multirun model=minilm engine=torch,onnxruntime

test: install
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: install-all
	$(BIN)/pytest -q -n 2 -m slow

lint: install-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.installed

install-all: .venv/.installed-all

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) --editable ".[dev]"
	@touch $@

.venv/.installed-all: .venv/.installed
	$(INSTALL) --editable ".[dev,openvino,benchmarks,browser]"
	@touch $@

# Pins what .venv holds now. Local version tags such as +cpu are dropped, so the pins hold on any platform.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools \
		| sed 's/+.*//' > constraints.txt
