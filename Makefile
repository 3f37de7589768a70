PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-quick lint gpu-check

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@ .venv/.installed

demo: .venv/.installed
	$(BIN)/vca-gen demo

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# These tests hold the CPU's promises, such as resuming to the bit, so they are shown no GPU.
# Many start a process, which would compile the package anew wherever Python is told to write no bytecode.
test: lint
	$(BIN)/python -m compileall -q vca_gen
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not gpu'

test-quick: .venv/.installed-dev
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not gpu and not slow'

gpu-check: .venv/.installed-dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This needs an NVIDIA GPU.")'
	$(BIN)/vca-gen doctor
	$(BIN)/pytest --numprocesses 4 -m gpu
	$(BIN)/vca-gen bench --contenders vca-fused softmax original --train S/2:256 S/2:32 XL/2:32 --sample S/2:256
	$(BIN)/python benchmarks/measure_loop.py
	$(BIN)/python benchmarks/measure_vae.py
