PYTHON ?= python3
GPU_PYTHON := $(shell command -v $(PYTHON))
# Most installed modules are never imported, so Python compiles and caches the others as it meets them.
INSTALL = .venv/bin/pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
PYTEST = OMP_NUM_THREADS=1 .venv/bin/pytest -n 2
# DeepSpeed looks for ninja on the PATH.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test test-slow release-check gpu-check gpu-test fuzz lint format install

demo: .venv/.installed
	.venv/bin/negotiation-trl train

test: install
	$(PYTEST) -m "not slow and not release and not gpu"

test-slow: install .venv/.slow
	$(PYTEST) --dist loadgroup --durations 10 -m "slow and not release"

release-check: install .venv/.slow .venv/.vllm
	.venv/bin/pytest -m release

# In the active environment, since .venv's pinned torch may not be the build that the GPU needs.
gpu-check:
	$(GPU_PYTHON) -m negotiation_trl.run.gpu_check $(FLAGS)

gpu-test:
	$(GPU_PYTHON) -m pytest -m gpu

fuzz: install
	$(INSTALL) atheris
	for reader in reply price catalog settings_and_logs; do \
	  .venv/bin/python tests/helpers/fuzzing.py $$reader -max_total_time=300 || exit; \
	done

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache
	.venv/bin/mypy

format: install
	.venv/bin/ruff format .
	.venv/bin/ruff check --fix .

install: .venv/.installed .venv/.kernels

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable ".[dev,openenv,quantization,wandb]"
	touch $@

# For Triton's interpreter. They stay off the import path, since other libraries act otherwise when they find Triton.
.venv/.kernels: .venv/.installed
	rm -rf .venv/kernels
	$(INSTALL) --no-deps --target .venv/kernels \
	  $(foreach name,triton fla-core liger-kernel einops,"$(name); sys_platform == 'linux'")
	touch $@

# The CUDA wheel without its compiled parts, for its CPU platform. It has versions of its own, so it stays apart too.
.venv/.vllm: .venv/.installed tests/real/vllm-requirements.txt
	rm -rf .venv/vllm
	.venv/bin/pip install --quiet --no-compile --no-deps --target .venv/vllm -r tests/real/vllm-requirements.txt
	find .venv/vllm/vllm -name '*.so' -delete
	touch $@

.venv/.slow: .venv/.installed
	$(INSTALL) --editable ".[deepspeed]" "transformers[serving]" pillow
	touch $@
