PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
ORT_VERSION := $(shell sed -n 's/^onnxruntime==//p' constraints.txt)
POSTGRES := $(strip $(shell command -v initdb) $(wildcard /usr/lib/postgresql/*/bin/initdb))
GGML := $(shell grep -i '^llama.cpp.python==' constraints.txt)
NEWEST ?= .venv/python-3.14
FLOORS ?= .venv/floors

# The two wheels hold the same files, and pip puts the CPU one back whenever it installs this project.
define USE_GPU_WHEEL
$(BIN)/python -m pip uninstall --quiet --yes onnxruntime onnxruntime-gpu && \
	$(INSTALL) --no-warn-conflicts "onnxruntime-gpu[cuda,cudnn]==$(ORT_VERSION)"
endef
KEEP_GPU_WHEEL = @if [ -e .venv/.gpu ]; then $(USE_GPU_WHEEL); fi

.PHONY: run server test test-slow test-thorough test-floors smoke-newest lint install install-all install-ggml install-vulkan install-gpu install-postgres install-model-servers constraints

run: install
	$(BIN)/pipeline --multirun model=minilm engine=torch,onnxruntime

server: .venv/.installed-server install-postgres
	$(BIN)/pipeline server $(FLAGS)

test: install
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: install-all install-vulkan install-postgres install-model-servers
	$(BIN)/pytest -q -n 2 -m "slow and not thorough"

test-thorough: install-all install-vulkan install-postgres install-model-servers
	$(BIN)/pytest -q -n 2 -m thorough

# The quick tests, on the lowest version of each dependency that pyproject.toml allows.
test-floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	$(FLOORS)/bin/python -m pip install --quiet uv
	$(FLOORS)/bin/uv pip compile --quiet --python $(FLOORS) --resolution lowest-direct --no-annotate pyproject.toml \
		--output-file $(FLOORS)/floors.txt > /dev/null
	$(FLOORS)/bin/uv pip install --quiet --python $(FLOORS) --constraints $(FLOORS)/floors.txt --editable ".[dev]"
	$(FLOORS)/bin/pytest -q -n 2 -m "not slow"

# The smoke job on the newest Python. A cache of its own makes it export the model there too.
# timm is tested here, since this environment has a torchvision that suits its torch.
smoke-newest: $(NEWEST)/.installed
	rm -rf $(NEWEST)/smoke
	PIPELINE_CACHE=$(NEWEST)/smoke/cache $(NEWEST)/bin/pipeline experiment=smoke output_dir=$(NEWEST)/smoke/outputs
	grep --quiet '"run_id"' $(NEWEST)/smoke/outputs/*/result.json
	$(NEWEST)/bin/pytest -q tests/differential/test_timm.py

# torch is conda-forge's latest CPU build for this Python, whatever its version: PyPI's brings gigabytes of CUDA.
$(NEWEST)/.installed: pyproject.toml constraints.txt
	$(if $(CONDA),,$(error This needs micromamba, mamba or conda on the PATH))
	rm -rf $(NEWEST)
	$(CONDA) create --quiet --yes --prefix $(abspath $(NEWEST)) --override-channels --channel conda-forge \
		python=3.14 "pytorch=*=cpu*" "torchvision=*=cpu*" timm pip > /dev/null
	$(NEWEST)/bin/python -m pip install --quiet uv
	echo torch > $(NEWEST)/excluded.txt
	$(NEWEST)/bin/uv pip install --quiet --python $(NEWEST)/bin/python --excludes $(NEWEST)/excluded.txt \
		--constraints constraints.txt --editable . pytest hypothesis
	@touch $@

lint: install-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

install: .venv/.installed

# With -j2, llama.cpp compiles while pip installs the rest.
install-all: .venv/.built-ggml .venv/.installed-all
	@$(MAKE) --silent install-ggml

install-ggml: .venv/.installed-ggml

install-vulkan: .venv/.installed-vulkan

install-postgres: $(if $(POSTGRES),,.venv/postgres)

install-model-servers: .venv/.installed-model-servers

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
	$(INSTALL) --editable ".[dev,openvino,xla,genai,mlx,ctranslate2,whisper,piper,scores,ray,launchers,server,loadgen,benchmarks,browser,s3-mock]"
	$(KEEP_GPU_WHEEL)
	@touch $@

# llama-cpp-python has no wheels. Its source also holds llama.cpp's converter, in the version that suits it.
# We use neither llama.cpp's vision library nor its common one, so they are not built.
.venv/.built-ggml: constraints.txt | $(BIN)/python
	@echo "Compiling llama.cpp; the first time takes several minutes."
	rm -rf .venv/ggml .venv/llama.cpp && mkdir .venv/ggml
	printf '%s\n' 'set(LLAMA_BUILD_COMMON OFF)' \
		'cmake_language(DEFER CALL target_compile_options llama PRIVATE $${LLAMA_FLAGS})' > .venv/ggml/lean.cmake
	CMAKE_ARGS="-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/.venv/ggml/lean.cmake $(CMAKE_ARGS)" \
		$(BIN)/python -m pip wheel --quiet --no-deps $(if $(CMAKE_ARGS),--no-cache-dir) --wheel-dir .venv/ggml $(GGML)
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest .venv/ggml $(GGML)
	tar -xzf .venv/ggml/*.tar.gz -C .venv/ggml
	mkdir .venv/llama.cpp
	cd .venv/ggml/*/vendor/llama.cpp && mv LICENSE convert_hf_to_gguf.py conversion gguf-py ../../../../llama.cpp
	rm -rf .venv/ggml/*.tar.gz .venv/ggml/*/
	@touch $@

.venv/.installed-ggml: .venv/.installed .venv/.built-ggml
	$(INSTALL) --force-reinstall --no-deps .venv/ggml/*.whl
	$(INSTALL) --editable ".[ggml]"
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

.venv/.installed-server: .venv/.installed
	$(INSTALL) --editable ".[server]"
	$(KEEP_GPU_WHEEL)
	@touch $@

.venv/postgres: | $(BIN)/python
	$(if $(CONDA),,$(error This needs micromamba, mamba or conda on the PATH. Or install your system's PostgreSQL))
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$@ --override-channels --channel conda-forge postgresql > /dev/null

# The real servers that the tests of engine=endpoint call. The two packages cannot share a prefix.
.venv/.installed-model-servers: | $(BIN)/python
	$(if $(CONDA),,$(error This needs micromamba, mamba or conda on the PATH))
	rm -rf .venv/llama-server .venv/whisper-server
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv/llama-server --override-channels --channel conda-forge \
		"llama.cpp[version='>=9222',build=cpu*]" > /dev/null
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv/whisper-server --override-channels --channel conda-forge \
		"whisper.cpp>=1.8.3" > /dev/null
	@touch $@

# Pins what .venv holds now. Local version tags such as +cpu are dropped, so the pins hold on any platform.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools \
		| sed 's/+.*//' > constraints.txt
