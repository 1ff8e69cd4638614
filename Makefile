# PYTHON=/path/to/python uses an existing environment and skips the set-up.
ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
SETUP := .venv/ready
else
# An offline host may have no linters. Only there is their absence a notice and not a failure.
NO_LINTERS := $(shell $(PYTHON) -c "import mypy, ruff" 2>/dev/null || echo yes)
endif

.PHONY: test test-oldest-torch lint demo sweep

test: lint
	$(PYTHON) -m pytest -q $(ARGS)

# Needs micromamba. Leaves out what needs Megatron, transformers or a later torch.
test-oldest-torch: .cache/oldest-torch
	$</bin/python -m pytest -q $(OLDEST_TORCH_TESTS:%=tests/test_%.py) $(ARGS)

OLDEST_TORCH_TESTS := bad_input old_torch context_parallel dropout extreme_values \
	features kernels lifetimes no_hangs properties sharding trial

.cache/oldest-torch:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge python=3.10 \
		pytorch-cpu=2.4 numpy packaging pyyaml tabulate pytest pytest-timeout

lint: $(SETUP)
ifdef NO_LINTERS
	@echo "ruff and mypy were NOT run: $(PYTHON) lacks one of them."
else
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
endif

demo: $(SETUP)
	$(PYTHON) -m examples.train_gpt $(ARGS)

# Every model type of transformers, which takes too long for `make test`.
sweep: $(SETUP)
	$(PYTHON) -m tests.model_sweep $(ARGS)

.venv/ready: requirements-dev.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet -r requirements-dev.txt
	touch $@
