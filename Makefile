PYTHON ?= python3
VENV := .venv
INSTALLED := $(VENV)/.installed
PYTEST := $(VENV)/bin/pytest --numprocesses=2 --dist=worksteal

.PHONY: train test test-all lint

# Trains the demo. Pass settings as: make train ARGS="ops=reference"
train: $(INSTALLED)
	$(VENV)/bin/python train.py $(ARGS)

test: $(INSTALLED)
	$(PYTEST) -m "not sweep" $(ARGS)

test-all: $(INSTALLED)
	$(PYTEST) $(ARGS)

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	mkdir -p $(VENV)/link && ln -sfn "$(CURDIR)" $(VENV)/link/halfstep
	$(VENV)/bin/mypy

$(INSTALLED): pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --editable ".[dev]"
	touch $@
