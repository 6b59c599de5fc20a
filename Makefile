PYTHON ?= python3
BIN := .venv/bin
# Without an NVIDIA GPU, the torch that development uses and its Triton, which a CPU build leaves out.
# With one, whatever fits pyproject.toml.
TORCH ?= $(if $(shell command -v nvidia-smi),,torch==2.13.0 "triton==3.7.1; sys_platform == 'linux'")
NATIVE := setup.py $(wildcard backends/cpu/native/*)
PYTEST := -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile --quiet

.PHONY: test-all demo quick test lint docs gallery sweep versions asan families bench gpu vllm vllm-install

.venv/installed: pyproject.toml $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@

# The backend is named, so that the demo fails where the C++ kernel was not built.
demo: .venv/installed
	$(BIN)/attnspec run examples/gemma3.attn --seq 8k --heads 4 --kv-heads 2 --head-dim 64 --backend cpu
	$(BIN)/attnspec verify examples/gemma3.attn

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) --sample --durations 10

# As `make test`, with all the cases of the costly tests in place of every tenth.
test-all: lint
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) --durations 10

# The inner loop, in under a minute: the language, the compiler, and a sample of the cpu backend, the runtime
# and the commands, with a tenth of hypothesis's examples.
QUICK := tests/dsl tests/compiler tests/backends/test_agreement.py tests/runtime/test_calls.py \
	tests/runtime/cache/test_decoding.py tests/cli/test_commands.py tests/cli/test_check.py
quick: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) --hypothesis-profile quick \
		-m "not slow" -k "not (triton or blocksparse)" $(QUICK)

# The compiled kernels on the simulator: every case on sm_80, sm_86 and sm_90, in every dtype.
# A round, such as `make sweep-0`, runs each case once. `make -j sweep` runs rounds side by side.
sweep: $(addprefix sweep-,0 1 2 3 4 5 6 7 8 9 10 11)

sweep-%: .venv/installed
	OMP_NUM_THREADS=1 ATTNSPEC_SWEEP=$* $(BIN)/pytest --quiet tests/backends/triton/sweep

# The kernels' tests on the Triton of torch 2.11, 2.13 and 2.14, and the runtime's on the oldest and newest torch.
versions: triton-3.6.0 triton-3.7.1 triton-3.8.0 torch-2.11.0 torch-2.14.1

# Each takes another round of the sweep, so that together they run every case on every GPU.
triton-3.6.0: ROUND := 0
triton-3.7.1: ROUND := 1
triton-3.8.0: ROUND := 2
triton-%: .venv/installed
	test -d build/$@ || $(BIN)/pip install --quiet --no-deps --target build/$@ triton==$*
	OMP_NUM_THREADS=1 PYTHONPATH=build/$@ ATTNSPEC_SWEEP=$(ROUND) \
		$(BIN)/python $(PYTEST) tests/simulator tests/backends tests/runtime/cache -k "triton or simulator"

torch-%:
	test -d build/$@ || $(PYTHON) -m venv build/$@
	build/$@/bin/pip install --quiet torch==$* pytest pytest-xdist --editable ".[scipy]"
	OMP_NUM_THREADS=1 build/$@/bin/python $(PYTEST) tests/runtime

# The cpu kernel's tests under AddressSanitizer and UBSan, on a build of their own. Needs g++.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
asan: .venv/installed
	CFLAGS="$(SANITIZE)" CXXFLAGS="$(SANITIZE)" LDFLAGS="$(SANITIZE)" \
		$(BIN)/python setup.py --quiet build --force --build-base build/asan --build-lib build/asan/lib
	PYTHONPATH=build/asan/lib ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		$(BIN)/pytest --quiet --capture=sys tests/backends tests/runtime/cache tests/runtime/test_calls.py \
		tests/runtime/test_paged.py tests/runtime/test_weights.py tests/runtime/test_rounding.py \
		-k "not (triton or blocksparse or reference)"

# The manual as a site. Any warning fails it.
docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs build/docs

gallery: .venv/installed
	$(BIN)/python -m tools.gallery

# Every family of transformers against its own attention, as a tiny random model.
families: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m tools.families --page docs/reference/families.md

bench: .venv/installed
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks.cpu

gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu
	$(MAKE) vllm
	$(LOCAL_ONLY) $(VLLM)/python -m benchmarks.serving

# The plug-in on the real engine, in an environment of its own.
VLLM := build/vllm/bin
VLLM_PIN := $(shell grep -o 'vllm==[0-9.]*' pyproject.toml)
VLLM_PIP := $(VLLM)/pip install --quiet --no-compile --no-warn-conflicts
HAS_GPU := $(shell command -v nvidia-smi)
LOCAL_ONLY := VLLM_HOST_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 GLOO_SOCKET_IFNAME=lo \
	VLLM_ENABLE_V1_MULTIPROCESSING=0
KERNEL := backends/cpu/_kernel.abi3.so

vllm: vllm-install $(KERNEL)
	$(LOCAL_ONLY) OMP_NUM_THREADS=1 $(VLLM)/pytest --quiet --durations 5 tests/vllm

# It writes only under build/, so it can run beside any other target.
vllm-install: build/vllm/installed

# Without a GPU, vLLM's wheel gets only what it imports, and a shim. attnspec is installed with no compiler,
# since it shares the checkout's kernel.
build/vllm/installed: pyproject.toml $(wildcard tests/vllm/shim/*.txt)
	test -x $(VLLM)/python || $(PYTHON) -m venv build/vllm
ifeq ($(HAS_GPU),)
	$(VLLM_PIP) torch==2.13.0 --requirement tests/vllm/shim/requirements.txt
	$(VLLM_PIP) --no-deps $(VLLM_PIN) --requirement tests/vllm/shim/without-dependencies.txt
	CC=false CXX=false $(VLLM_PIP) --no-deps --no-build-isolation --editable . --editable tests/vllm/shim
else
	CC=false CXX=false $(VLLM_PIP) pytest "setuptools>=70.1" --editable ".[hf,vllm]"
endif
	touch $@

$(KERNEL): $(NATIVE) | build/vllm/installed
	$(VLLM)/python setup.py --quiet build_ext --inplace
