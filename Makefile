PYTHON ?= python3
BIN := .venv/bin
ON_ALL_CORES := --numprocesses auto --dist worksteal

.PHONY: demo test test-lowest

demo: .venv/installed
	$(BIN)/qtool quantize samples/fashion.onnx --data samples/calibration.npz -o build/fashion.int8.onnx
	$(BIN)/qtool inspect build/fashion.int8.onnx --reference samples/fashion.onnx \
		--data samples/evaluation.npz --labels samples/labels.txt

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q $(ON_ALL_CORES)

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
