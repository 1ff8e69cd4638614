# PYTHON=/path/to/python uses an existing environment and skips the set-up.
ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
SETUP := .venv/ready
# Many tests use one core. Those of a file share their launches, so a file stays on one worker.
WORKERS := -n 2 --dist loadfile
# Recurrent layers need this release. Its wheel is for Python 3.12, so it is unpacked, not installed.
DEMO_MEGATRON := .cache/megatron-core-0.21.0
else
# An offline host may have no linters. Only there is their absence a notice and not a failure.
NO_LINTERS := $(shell $(PYTHON) -c "import mypy, ruff" 2>/dev/null || echo yes)
endif

# Many images set this. Each process of the tests would then compile Megatron and us anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-oldest-torch lint demo sweep

test: lint
	$(PYTHON) -m pytest -q $(WORKERS) $(ARGS)

# Also the whole of each sweep, and every check on every release.
.PHONY: test-long
test-long: lint
	$(PYTHON) -m pytest -q --long $(ARGS)

# Each kernel, strategy, layout and integration once, on one GPU. It names what it had to skip.
.PHONY: test-gpu
test-gpu: $(SETUP)
	$(PYTHON) -m pytest -q -rsfE --device cuda --selection tests/gpu/selection.txt \
		-n 4 --dist loadgroup $(ARGS)

# Needs micromamba. Leaves out what needs Megatron, transformers or a later torch.
test-oldest-torch: .cache/oldest-torch
	$</bin/python -m pytest -q $(OLDEST_TORCH_TESTS:%=tests/%.py) $(ARGS)

OLDEST_TORCH_TESTS := $(addprefix unit/test_,dealing kernels mixers old_torch sharding sparse trial) \
	$(addprefix distributed/test_,bad_input context_parallel dropout extreme_values features \
		lifetimes mixers no_hangs partition properties sparse)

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

demo: $(SETUP) $(DEMO_MEGATRON)
	$(DEMO_MEGATRON:%=PYTHONPATH=%) $(PYTHON) -m examples.train_gpt $(ARGS)

.cache/megatron-core-%: | $(SETUP)
	$(PYTHON) -c "from tests.support.megatron_core.releases import wheel; wheel('megatron-core', '$*')"

# Every model type of transformers, which takes too long for `make test`.
sweep: $(SETUP)
	$(PYTHON) -m tests.support.model_sweep $(ARGS)

.venv/ready: requirements-dev.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet -r requirements-dev.txt
	touch $@
