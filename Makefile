PYTHON ?= python3
BIN := .venv/bin
TOOLCHAINS := horizon qualcomm rknn sophgo
SYSTEM_PACKAGES := chromium cmake g++-aarch64-linux-gnu gcc-arm-linux-gnueabihf \
	gcc-mingw-w64-x86-64-win32 libc6-dev-armhf-cross libjpeg-dev libpng-dev \
	openssh-client openssh-server qemu-user

.PHONY: demo test quick lint

# The main job on the shipped example, with no vendor software.
demo: .venv/base build/example.onnx
	$(BIN)/npufit check build/example.onnx --target rk3588; test $$? = 1
	$(BIN)/npufit fix build/example.onnx --target rk3588 --no-compiler -o build/example-rk3588.onnx
	$(BIN)/npufit build build/example.onnx --target cpu -o build/example-cpu
	$(BIN)/npufit run build/example-cpu --inputs build/example.npz -o build/example-out.npz

# Everything, with the real vendor toolchains.
test: lint .venv/all
	$(MAKE) .venv/board || test -z "$$CI"
	for name in $(TOOLCHAINS); do $(BIN)/npufit sdk install $$name || test -z "$$CI" || exit 1; done
	test -z "$$CI" || dpkg -s $(SYSTEM_PACKAGES) >/dev/null 2>&1 || \
		(apt-get update -qq && apt-get install -y -qq $(SYSTEM_PACKAGES))
	$(BIN)/pytest -n 2 -rs

# Under a minute, with no vendor software.
TESTS ?= tests/verdict tests/tensors tests/transforms/rewrites
quick: .venv/dev
	$(BIN)/pytest -n 2 $(TESTS) -m "$(foreach name,$(TOOLCHAINS),not $(name) and) not board and not slow"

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

# What a board has: onnxruntime's C library, and Python 3.8 with NumPy.
.venv/board: .venv/base
	micromamba create --yes --quiet --prefix $(abspath .venv/on-board) --channel conda-forge \
		onnxruntime-cpp python=3.8 numpy pip
	.venv/on-board/bin/python -m pip install --quiet --no-deps --target .venv/on-board/engines onnxruntime
	touch $@
