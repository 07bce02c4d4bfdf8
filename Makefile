PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: install demo test test-slow test-accelerator lint lock

install: .venv/.installed

demo: install
	$(BIN)/t5x-like demo

test: install
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m "not oracle and not slow"

test-slow: .venv/.oracles
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m "oracle or slow" --durations=10

# On a GPU or TPU, after `.venv/bin/pip install '.[cuda]'` or '.[tpu]'.
test-accelerator: install
	$(BIN)/t5x-like doctor
	$(BIN)/pytest -m accelerator

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs uv. To move to newer versions, remove constraints.txt first.
lock:
	uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-annotate --no-header \
		--extra dev --extra oracles --extra wandb --output-file constraints.txt

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@

.venv/.oracles: .venv/.installed
	$(INSTALL) --editable '.[dev,oracles,wandb]'
	$(INSTALL) --no-deps t5==0.9.4
	touch $@
