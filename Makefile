PYTHON ?= python3
BIN := .venv/bin
# Without an NVIDIA GPU, the torch that development uses. With one, whatever fits pyproject.toml.
TORCH ?= $(if $(shell command -v nvidia-smi),torch,torch==2.13.0)
NATIVE := setup.py $(wildcard backends/cpu/native/*)

.PHONY: demo test lint asan families bench gpu

.venv/installed: pyproject.toml $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/attnspec run examples/gemma3.attn --seq 8k --heads 4 --kv-heads 2 --head-dim 64
	$(BIN)/attnspec verify examples/gemma3.attn

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile --durations 10 --quiet

# The cpu kernel's tests under AddressSanitizer and UBSan, on a build of their own. Needs g++.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
asan: .venv/installed
	CFLAGS="$(SANITIZE)" CXXFLAGS="$(SANITIZE)" LDFLAGS="$(SANITIZE)" \
		$(BIN)/python setup.py --quiet build --force --build-base build/asan --build-lib build/asan/lib
	PYTHONPATH=build/asan/lib ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		$(BIN)/pytest --quiet --capture=sys tests/backends tests/runtime/cache tests/runtime/test_calls.py \
		-k "not (triton or blocksparse or reference)"

# Every family of transformers against its own attention, as a tiny random model.
families: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.hf.sweep --page docs/families.md

bench: .venv/installed
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks.cpu

gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu
