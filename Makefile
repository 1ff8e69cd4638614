# PYTHON=/path/to/python uses an existing environment and skips the set-up.
ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
SETUP := .venv/ready
endif

.PHONY: test lint demo

test: lint
	$(PYTHON) -m pytest $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

demo: $(SETUP)
	$(PYTHON) -m examples.train_gpt $(ARGS)

.venv/ready: requirements-dev.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet -r requirements-dev.txt
	touch $@
