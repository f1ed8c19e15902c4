PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS ?= importing moving predicting training fine_tuning checkpoints embedding sentiment prompts photos parquet_tables reading reruns memory processes ranks optimized typed_tensors pools array_files
PYTEST := -m pytest -n 2 --dist loadfile
# Two test processes share the cores, and idle OpenMP threads would otherwise spin on them.
TEST_ENV := OMP_WAIT_POLICY=PASSIVE
# torch takes one accelerator a process, so the simulated one gets processes of its own.
simulated = PYTHONPATH=tests $(1) -m simulated_device $(1) -m pytest -n 2 tests/device

.PHONY: demo test test-quick lint docs bench bench-gpu wheels

demo: .venv/demo.stamp
	@PATH="$(CURDIR)/$(BIN):$$PATH" examples/demo.sh

test: .venv/dev.stamp
	$(TEST_ENV) $(BIN)/python $(PYTEST)
	$(TEST_ENV) $(call simulated,$(BIN)/python)

# Leaves out what is marked slow: downloads, compilers, and most further processes.
test-quick: .venv/dev.stamp
	$(TEST_ENV) HF_HUB_OFFLINE=1 $(BIN)/python $(PYTEST) -m "not slow"

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check src tests examples benchmarks
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/dev.stamp
	$(BIN)/mkdocs build --strict

bench: .venv/bench.stamp
	@for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit 1; done

bench-gpu: .venv/dev.stamp
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/gpu_tasks.py

# What .ci/gpu needs on a machine with no network, besides torch, NumPy and pytest.
# For another Python there: ARGS="--python-version 3.12".
wheels: .venv/dev.stamp
	$(BIN)/python -m pip download --quiet --no-deps -c requirements/dev.txt $(ARGS) -d wheels tqdm narwhals xxhash pytest-timeout

# Only what the demo imports, at the locked versions. Python compiles the few files that it loads.
.venv/demo.stamp: requirements/dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -c requirements/dev.txt -e '.[tables]' transformers
	touch $@

.venv/dev.stamp: requirements/dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements/dev.txt -e .
	touch $@

.venv/bench.stamp: requirements/bench.txt .venv/dev.stamp
	$(BIN)/python -m pip install --quiet -r requirements/dev.txt -r requirements/bench.txt
	touch $@

# The tests on other versions, each in an environment of its own. ARGS go to pytest.
OTHERS := test-torch2.11 test-torch2.14 test-pandas2 test-python3.10 test-python3.13
.PHONY: $(OTHERS)
PINS = torch==2.13.0
test-torch2.11: PINS = 'torch==2.11.*'
test-torch2.14: PINS = 'torch==2.14.*'
test-pandas2: PINS = torch==2.13.0 'pandas==2.*'
test-python3.10: PYTHON = python3.10
test-python3.13: PYTHON = python3.13

$(OTHERS): test-%:
	test -x .venv-$*/bin/python || $(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet $(PINS) -r requirements/test.in -e '.[all]'
	$(TEST_ENV) .venv-$*/bin/python $(PYTEST) $(ARGS)
	$(TEST_ENV) $(call simulated,.venv-$*/bin/python)
