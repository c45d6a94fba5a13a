PYTHON ?= python3
BIN := .venv/bin
ON_ALL_CORES := --numprocesses auto --dist worksteal

# The tests whose results depend on which int8 kernels the CPU has.
KERNEL_TESTS := $(addprefix tests/,analysis api formats parameters passes plan search \
	end_to_end/test_random_nets.py end_to_end/test_stored_files.py end_to_end/test_untidy_models.py)

.PHONY: demo demo-lowest test test-lowest test-without-vnni

demo: .venv/installed
demo-lowest: .venv-lowest/installed
demo-lowest: BIN := .venv-lowest/bin
demo demo-lowest:
	$(BIN)/qtool quantize samples/fashion.onnx --data samples/calibration.npz -o build/fashion.int8.onnx
	$(BIN)/qtool inspect build/fashion.int8.onnx --reference samples/fashion.onnx \
		--data samples/evaluation.npz --labels samples/labels.txt

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q $(ON_ALL_CORES)

test-without-vnni: .venv/installed-dev
	$(BIN)/python tests/without_vnni/run.py $(BIN)/pytest -q $(ON_ALL_CORES) $(KERNEL_TESTS)

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest -q $(ON_ALL_CORES)

.venv-lowest/installed: pyproject.toml tests/lowest-versions.txt
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet --constraint tests/lowest-versions.txt --editable '.[dev]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch .venv/installed $@
