PYTHON ?= python3
VENV := .venv
INSTALLED := $(VENV)/.installed

.PHONY: train test lint

# Trains the demo. Pass settings as: make train ARGS="ops=reference"
train: $(INSTALLED)
	$(VENV)/bin/python train.py $(ARGS)

test: $(INSTALLED)
	$(VENV)/bin/pytest --numprocesses=2 --dist=worksteal $(ARGS)

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(INSTALLED): pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --editable ".[dev]"
	touch $@
