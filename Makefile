PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint

# The main job on the shipped example, with no vendor software.
demo: .venv/base build/example.onnx
	$(BIN)/npufit check build/example.onnx --target rk3588; test $$? = 1
	$(BIN)/npufit fix build/example.onnx --target rk3588 --no-compiler -o build/example-rk3588.onnx
	$(BIN)/npufit build build/example.onnx --target cpu -o build/example-cpu
	$(BIN)/npufit run build/example-cpu --inputs build/example.npz -o build/example-out.npz

# Everything, with the real vendor toolchains.
test: lint .venv/all
	$(BIN)/npufit sdk install rknn || test -z "$$CI"
	$(BIN)/npufit sdk install horizon || test -z "$$CI"
	test -z "$$CI" || \
		(command -v chromium && command -v aarch64-linux-gnu-g++ && command -v qemu-x86_64) || \
		(apt-get update -qq && apt-get install -y -qq chromium g++-aarch64-linux-gnu qemu-user)
	$(BIN)/pytest -n 2 -rs

# Under a minute, with no vendor software.
quick: .venv/dev
	$(BIN)/pytest -n 2 -m "not rknn and not horizon and not slow"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

build/example.onnx: examples/make_example.py .venv/base
	$(BIN)/python examples/make_example.py build

.venv/base: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/all: .venv/dev
	$(BIN)/pip install --quiet --editable '.[all]' 'torch==2.13.0'
	touch $@

.venv/dev: .venv/base
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
