# Each target makes the virtual environment that it needs, so a fresh clone needs only Python 3.11 and make.

PYTHON ?= python3
SEEDS ?= 0:3000
MUTANTS ?= 0:100000
NATIVE ?= 1
COMMITS ?= HEAD
EVERY ?= 1
BIN := .venv/bin
ARM_WITH_I8MM := max,sve=off,sme=off,pauth=off  # Those three are slow to emulate, and no kernel uses them.
# QEMU aborts when the child of a fork starts a thread, as the test `pool_grows` has it do.
ARM_TESTS := tests/targets/cpu/codegen tests/targets/cpu/kernels tests/targets/cpu/microkernels/test_steps.py \
	tests/targets/cpu/microkernels/test_table.py tests/targets/cpu/runtime/test_thread_pool.py tests/test_shared_cases.py \
	tests/targets/cpu/llvm/test_linker.py tests/test_models.py -k 'not (compiles_to or registers or instructions or ref] or long_inputs or pytorch or pool_grows)'
KERNEL_TESTS := tests/targets tests/frontends/onnx/operators tests/passes tests/test_conformance.py tests/test_differential.py

.PHONY: demo test test-arm test-arm-short test-cluster test-torch test-newest-triton test-windows test-install differential replay mutants guarded bench bench-trees clients exports libraries seq2seq-parity bench-seq2seq sweep gpu-models gpu-counts gpu-check lint format clean export-sweep

demo: .venv/has-demo
	$(BIN)/python examples/search.py

test: .venv/has-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal

test-arm: .venv/has-dev
	.ci/arm neoverse-n1 --numprocesses auto --dist worksteal $(ARM_TESTS)
	.ci/arm $(ARM_WITH_I8MM) --numprocesses auto --dist worksteal $(ARM_TESTS)

test-arm-short: .venv/has-dev
	.ci/arm $(ARM_WITH_I8MM) tests/targets/cpu/microkernels/test_table.py tests/targets/cpu/microkernels/test_steps.py \
		tests/targets/cpu/runtime/test_thread_pool.py tests/targets/cpu/llvm/test_linker.py \
		-k 'wherever or neon- and (multiplies_what or blocks_on_every and 4-4) or any_number_of_threads and 16'

test-cluster: .venv/has-dev
	$(BIN)/pytest -m cluster tests/batch

test-newest-triton: .venv/has-dev
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target build/triton 'triton<3.10'
	PYTHONPATH=build/triton $(BIN)/pytest --numprocesses auto --dist worksteal tests/targets/gpu $(ONLY)

test-torch: .venv-test-torch/ready
	.venv-test-torch/bin/pytest --numprocesses auto --dist worksteal tests/frontends/torch tests/compat/torch

test-windows:  # Under Wine. It needs micromamba, and root to install Debian's packages.
	PYTHON=$(PYTHON) .ci/windows --numprocesses auto --dist worksteal

test-install:
	PYTHON=$(PYTHON) .ci/install

bench: .venv-bench/ready
	.venv-bench/bin/pip install --quiet --no-deps openvino==2026.5.1  # Its dependencies report usage over the network.
	.venv-bench/bin/python -m benchmarks.models

bench-trees: .venv-trees/ready  # Treelite needs gcc.
	.venv-trees/bin/python -m benchmarks.trees

clients: .venv-clients/ready
	.venv-clients/bin/python -m benchmarks.clients

exports: .venv-exports/ready
	unshare --map-root-user --net .venv-exports/bin/python -m benchmarks.exports

libraries: .venv-libraries/ready  # Some of them download files and report usage, so they get no network.
	unshare --map-root-user --net .venv-libraries/bin/python -m benchmarks.libraries

seq2seq-parity: .venv-libraries/ready
	PYTHONPATH=tests .venv-libraries/bin/python -m benchmarks.seq2seq_parity

bench-seq2seq: .venv-libraries/ready
	.venv-libraries/bin/python -m benchmarks.seq2seq

sweep: .venv-sweep/ready
	.venv-sweep/bin/python -m benchmarks.sweep export
	.venv-sweep/bin/python -m benchmarks.sweep rewrite
	.venv-sweep/bin/python -m benchmarks.sweep check
	.venv-sweep/bin/python -m benchmarks.sweep report --page docs/sweep.md

differential: .venv/has-dev
	GRAPHKILN_SEEDS=$(SEEDS) $(BIN)/pytest --numprocesses auto --dist worksteal tests/test_differential.py

replay: .venv/has-dev
	PYTHONPATH=.:tests $(BIN)/python -m replay $(COMMITS)

mutants: .venv/has-dev
	mkdir -p build
	PYTHONPATH=.:tests $(BIN)/python -m mutation.corpus build/corpus.pickle
	PYTHONPATH=.:tests $(BIN)/python -m mutation build/corpus.pickle $(MUTANTS) --native $(NATIVE)
	GRAPHKILN_MUTANTS=100000 $(BIN)/pytest tests/runtime/test_saved.py -k any_change

export-sweep: .venv/has-dev
	GRAPHKILN_EVERY=$(EVERY) $(BIN)/pytest --numprocesses auto --dist worksteal -m long tests/export

guarded: .venv/has-dev
	GRAPHKILN_GUARD=end $(BIN)/pytest --numprocesses auto --dist worksteal $(KERNEL_TESTS)
	GRAPHKILN_GUARD=start $(BIN)/pytest --numprocesses auto --dist worksteal $(KERNEL_TESTS)

gpu-models: .venv/has-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal -m long tests/targets/gpu

gpu-counts: .venv-bench/ready
	.venv-bench/bin/pip install --quiet --disable-pip-version-check --editable '.[gpu]'
	.venv-bench/bin/python -m benchmarks.gpu.counts

# It takes the packages that are installed, since a machine with a GPU may have no network.
gpu-check:
	PYTHONPATH=src:.:tests $(PYTHON) -m benchmarks.gpu.check

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf .venv* build dist .*_cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The file records that the extra of its name is installed.
.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

# These extras pin other versions of some packages, so each has an environment to itself.
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
