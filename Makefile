PYTHON ?= python3
INSTALL = .venv/bin/pip install --quiet --constraint constraints.txt
# DeepSpeed looks for ninja on the PATH.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test test-slow lint format install

demo: install
	.venv/bin/accelerate launch recipes/sdpo.py

test: install
	.venv/bin/pytest -m "not slow"

test-slow: .venv/.slow
	.venv/bin/pytest -m slow

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

format: install
	.venv/bin/ruff format .
	.venv/bin/ruff check --fix .

install: .venv/.installed

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv/.slow: .venv/.installed
	$(INSTALL) --editable ".[deepspeed]" "transformers[serving]" pillow
	touch $@
