PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
export PATH := $(abspath $(BIN)):$(PATH)
# Python compiles a module at its first import and keeps the result. pip would compile ten times as many.
INSTALL := $(BIN)/pip install --quiet --no-compile
GPU_TESTS := python -m pytest -k 'cuda or nccl or gpu or steady or pinning' $$(grep -rlE '"nccl"|on_gpus' tests --include='test_*.py')
unexport PYTHONDONTWRITEBYTECODE

.PHONY: openmpi4 demo test lint format installable sanitize bench soak faults gpu-check gpu-stubs frameworks torch-suite check venv

demo: venv
	horovodrun -np 2 python examples/fashion_mnist.py

test: venv
	pytest -n 2 --dist loadgroup --durations=10 --ignore=tests/install

lint: venv
	ruff check .
	ruff format --check .
	lint-imports
	mypy

format: venv
	ruff check --fix-only .
	ruff format .

installable: venv
	pytest --timeout=900 tests/install

sanitize:
	bash csrc/sanitize.sh

bench: venv
	python benchmarks/run.py $(if $(HOROVOD),--horovod $(HOROVOD))
	python benchmarks/scaling.py
	python benchmarks/slow_links.py
	python benchmarks/simulation.py
	python benchmarks/cpu.py
	python benchmarks/switches.py
	rondel run -np 2 python benchmarks/health.py
	python benchmarks/data.py
	python benchmarks/data_large.py cold
	python benchmarks/recovery.py
	python benchmarks/commit.py
	python benchmarks/sharded_memory.py

soak: venv
	python benchmarks/soak.py
	python benchmarks/soak_elastic.py

faults: venv
	pytest tests/health/faults.py

# Installs nothing, so it needs no network: `python` must have a GPU build of torch, rondel, pytest and its timeout plug-in.
gpu-check:
	python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU.")'
	python benchmarks/gpu_step.py; speed=$$?; \
	$(GPU_TESTS) && exit $$speed

gpu-stubs: venv
	for version in 2.8.0 2.11.0 2.14.1; do python tests/cuda_stubs/run.py $$version $(GPU_TESTS) || exit; done

frameworks: venv
	$(INSTALL) torch==2.13.0 --editable '.[frameworks]'
	pytest tests/frameworks/frameworks.py

torch-suite: venv
	python tests/backend/torch_suite.py

check: lint sanitize installable test

# An Open MPI 4 that bundles its PMIx, for one test.
openmpi4: venv
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/openmpi4 --channel conda-forge openmpi=4.1

venv: $(READY)

$(READY): pyproject.toml CMakeLists.txt $(wildcard csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0 --editable '.[dev]'
	$(BIN)/python -c 'import torch._dynamo'  # once, and not by all ranks of the first job at a time
	touch $@
