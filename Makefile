PYTHON ?= python3
VENV ?= .venv
# The GPU's bindings, where its vendor's tools are installed.
CUDA = $(if $(shell nvidia-smi | grep "CUDA Version: 12"),cuda12,cuda)
GPU := $(if $(shell command -v nvidia-smi),$(CUDA),$(if $(shell command -v rocminfo),hip))
comma := ,

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(VENV)/bin/python examples/01_fused_gemm.py

test: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(VENV)/bin/python -m pytest -q -n auto --dist worksteal -m "not slow"

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

EXTRAS_demo := clang$(if $(GPU),$(comma)$(GPU))
EXTRAS_test := $(EXTRAS_demo),plot,test
EXTRAS_lint := lint

$(VENV)/.demo $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e ".[$(EXTRAS_$*)]"
	touch $@

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)
