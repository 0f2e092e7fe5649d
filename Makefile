PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run draw check test test-arm test-windows lint docs bench

run: $(VENV)/.has-singe
	$(BIN)/singe train

# Builds a page to draw a digit on, from the model of `make run`.
draw: $(VENV)/.has-wasm
	$(BIN)/python examples/draw_digit/build.py

# One case of each test in the folders that start few processes.
QUICK := tests/graph tests/compiler/lowering tests/compiler/schedule tests/compiler/test_verify.py \
	tests/compiler/cpu/test_build_kernels.py tests/compiler/cpu/test_memory.py tests/tensor tests/nn \
	tests/module tests/optim tests/config tests/release tests/transforms/jit/test_function.py \
	tests/transforms/test_scan.py tests/transforms/test_vmap.py \
	tests/train/test_learner.py tests/export/onnx/test_calls.py tests/test_architecture.py \
	tests/test_public_api.py tests/test_reference.py

check: lint $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --cases 1 $(QUICK)

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto

# Under emulation, which takes many minutes. For a part: make test-arm TESTS=tests/record
# The two ignored files need mpiexec or torchrun.
TESTS ?= tests/compiler tests/record tests/train tests/transforms/jit \
	tests/release tests/core/test_files.py tests/cli/test_continuing.py tests/export/standalone \
	--ignore tests/train/distributed/group/test_process_group.py --ignore tests/train/distributed/test_processes.py

# QEMU 7.2 itself aborts when the forked child of a process with threads starts one.
test-arm:
	$(PYTHON) tools/emulate.py arm -m pytest -q --cases 1 -k 'not (a_forked_child or may_fork)' $(TESTS)

test-windows:
	$(PYTHON) tools/emulate.py windows -m pytest -q $(TESTS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes docs/reference.md from the docstrings.
docs: $(VENV)/.has-singe
	$(BIN)/python tools/reference.py

# For a part of it: make bench ARGS="steps memory convnet"
bench: $(VENV)/.has-bench
	@$(BIN)/python benchmarks/run.py $(ARGS)

$(VENV)/.has-singe: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

# One stamp for each extra, so that `make run` installs no PyTorch.
$(VENV)/.has-%: $(VENV)/.has-singe
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
