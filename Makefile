PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test bench gpu-check

demo: $(INSTALLED)
	$(BIN)/python -m wdd fit --config demo.yaml

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist worksteal

# DATA is any --data.source that holds CIFAR-10.
export DATA

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks --data "$${DATA:-cifar10}"

# Installs nothing: it runs with whichever Python is active. PARTS chooses some of its parts.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(PARTS)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
