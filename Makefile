# Each target makes the environment that it needs. Choose another with `make test PYTHON=python3.12 VENV=.venv312`.
PYTHON ?= python3
VENV ?= .venv
export TEST_SEED ?= 0
BIN := $(VENV)/bin
WITH_TORCH := PYTHONPATH=$(VENV)/pytorch
NATIVE := $(shell find tracedispatch -name '*.cc' -o -name '*.h')

.PHONY: demo bench test test-sample test-all test-outside test-torch test-torch-all test-peers test-sanitized test-cuda test-device notebooks reference backends lint
# Any model but a GPT-2 comes from PyTorch.
demo: $(VENV)/.hub $(if $(findstring --model,$(ARGS)),$(if $(findstring gpt2,$(ARGS)),,$(VENV)/.torch))
	$(WITH_TORCH) $(BIN)/tracedispatch demo $(ARGS)

bench: $(VENV)/.hub
	$(BIN)/tracedispatch bench $(ARGS)

# Most of the time goes to XLA, so its programs are kept, and it optimises only the tests marked `optimised`.
test: $(VENV)/.test
	$(BIN)/pytest -n auto --unoptimised --xla-cache=$(VENV)/xla-cache -m "not sweep and not outside" $(ARGS)

# One case of each long sweep.
test-sample: $(VENV)/.test
	$(BIN)/pytest -n auto --sample=$(TEST_SEED) -m "sweep and not outside" $(ARGS)

test-all: $(VENV)/.test $(VENV)/.libtpu $(VENV)/.transformers
	$(BIN)/pytest -n auto $(ARGS)

# The notebooks, the pictures in Chromium, the TPU compiler and the wheel.
test-outside: $(VENV)/.test $(VENV)/.libtpu $(VENV)/.transformers
	$(BIN)/pytest -n auto -m outside $(ARGS)

# td.from_torch, with a sample of its sweeps. The import fails where the tests would only be skipped.
test-torch: $(VENV)/.test $(VENV)/.torch
	$(WITH_TORCH) $(BIN)/python -c 'import torch, transformers'
	$(WITH_TORCH) $(BIN)/pytest -n auto --unoptimised --xla-cache=$(VENV)/xla-cache -m "not sweep" \
	  tests/pytorch tests/weights/test_peft.py tests/test_package.py -k "pytorch or peft or from-torch" $(ARGS)

# Every core operator on PyTorch's own samples, and every architecture and published model on transformers 5 and 4.
test-torch-all: $(VENV)/.test $(VENV)/.torch $(VENV)/.transformers
	$(WITH_TORCH) $(BIN)/pytest -n auto tests/pytorch tests/weights/test_peft.py $(ARGS)
	PYTHONPATH=$(VENV)/transformers:$(VENV)/pytorch $(BIN)/pytest -n auto tests/pytorch/test_transformers.py \
	  tests/pytorch/test_generate.py $(ARGS)

# Flax's and JAX's own tests, from their source packages, with td.jit and td.grad swapped in and under a mode.
test-peers: $(VENV)/.test
	$(BIN)/python tests/peers/run.py $(VENV)/peers $(ARGS)

# The C++ kernels' tests under the address and undefined-behaviour sanitizers. It needs GCC on Linux.
test-sanitized: $(VENV)/.test
	$(BIN)/python tests/native/sanitized.py $(VENV)/sanitized -n auto --unoptimised -m "not sweep" $(ARGS)

# Estimates by XLA's GPU compiler, without a GPU. JAX's CUDA plugin takes 4.5 GB, so it has its own environment.
test-cuda:
	$(MAKE) VENV=$(VENV)-cuda $(VENV)-cuda/.test
	$(VENV)-cuda/bin/pip install --quiet "jax[cuda13]"
	JAX_PLATFORMS=cpu $(VENV)-cuda/bin/pytest tests/estimate tests/sharding -m outside -k gpu_compiler $(ARGS)

# On a GPU or a TPU, in the environment that has JAX's build for it.
test-device:
	$(PYTHON) -m pytest -m "gpu or tpu" $(ARGS)

notebooks: $(VENV)/.test $(VENV)/.libtpu $(VENV)/.transformers $(VENV)/.torch
	KEEP_OUTPUTS=1 $(BIN)/pytest tests/test_notebooks.py $(ARGS)

reference: $(VENV)/.test
	$(BIN)/python docs/make_reference.py

# The generator names a package after its namespace, which cannot be `numpy`.
backends: $(VENV)/.test
	for name in numpy pallas; do \
	  $(BIN)/tracedispatch gen-backend -s tracedispatch/backends/$$name/$$name.yaml -o build/backends && \
	  cp build/backends/$${name}_backend/__init__.py build/backends/$${name}_backend/interface.py \
	    tracedispatch/backends/$$name || exit 1; \
	done

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed. Name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.hub $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@

# Off the import path, so that the other tests show that the package works without PyTorch.
$(VENV)/.torch: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade --no-compile --target $(VENV)/pytorch "torch==2.13.0" "transformers>=5,<6" peft expecttest
	@touch $@

# Version 4, for one notebook and `test-torch-all`. It is off the import path, because it needs older tokenizers and hub clients than the tests.
$(VENV)/.transformers: $(VENV)/.test
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/transformers "transformers>=4.57,<5" \
	  "tokenizers==0.22.*" "huggingface_hub<1" regex requests urllib3 idna charset_normalizer certifi
	@touch $@

# Off the import path: JAX loads a libtpu that it finds, and without a TPU that asks for a metadata server.
# It is built for x86-64 Linux only, and not every index has it. Without it, its tests show as skipped.
$(VENV)/.libtpu: $(VENV)/.test
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/tpu-compiler \
	  "$$($(BIN)/python -c 'from importlib.metadata import requires; print(next(r for r in requires("jax") if r.startswith("libtpu")).split(";")[0])')" \
	  && touch $@ || echo "libtpu could not be installed, so NOTHING IS COMPILED FOR A TPU in this run." >&2
