# The front door. It needs a C compiler and Python 3.10 or later, and sets up the rest in VENV.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
RANKS ?= 2
WERROR ?= OFF
# More arguments for the example, the tests or a benchmark.
ARGS ?=

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

C_FILES := $(shell find include src cli python examples tests -name '*.[ch]' -o -name '*.cpp')
# clang-tidy skips what needs headers that this machine lacks.
UNTIDY := $(if $(wildcard /usr/include/ucp),,src/transport/ucx/%)
# A few functions would use up the analyzer's whole budget of 225,000 steps, at seconds each.
TIDY_BUDGET := $(if $(WEFT_TEST_FULL),,-Xclang -analyzer-config -Xclang max-nodes=40000)
COMMA := ,
# Configures the C tests in the folder $(1), with the options $(2), and builds them or the targets $(3).
c_build = "$(BIN)/cmake" -B $(1) -G Ninja -DWEFT_TESTS=ON -DWEFT_WERROR=$(WERROR) $(2) && \
	"$(BIN)/cmake" --build $(1) $(addprefix --target ,$(3))
# Also runs them, two a core since many only wait, and then shows the cases that they skipped.
c_tests = $(call c_build,$(1),$(2)) && \
	"$(BIN)/ctest" --test-dir $(1) --output-on-failure -j $$((2 * $$(nproc))) $(if $(WEFT_TEST_FULL),,-LE full) && \
	sed -n '/^skipped: /p' $(1)/Testing/Temporary/LastTest.log

.PHONY: train install test test-c test-python test-address test-thread test-gpu test-npu test-aarch64 \
	test-portable test-pytorch-collectives test-pytorch-suite test-scale test-slurm bench api lint format clean
.NOTPARALLEL:

train: install
	"$(BIN)/weft" run -n $(RANKS) "$(BIN)/python" examples/train.py $(ARGS)

test: test-c test-python

test-c: $(VENV)/.weft-requirements
	$(call c_tests,$(BUILD)/tests)

test-scale: $(VENV)/.weft-requirements
	$(call c_build,$(BUILD)/tests,,scale_ranks)
	WEFT_TEST_SCALE=1 tests/support/check.sh 0 ' 0 failed' $(BUILD)/tests/tests/scale_ranks

test-address: $(VENV)/.weft-requirements
	$(call c_tests,$(BUILD)/address,-DCMAKE_BUILD_TYPE=RelWithDebInfo '-DWEFT_SANITIZE=address$(COMMA)undefined')

test-thread: $(VENV)/.weft-requirements
	$(call c_tests,$(BUILD)/thread,-DCMAKE_BUILD_TYPE=RelWithDebInfo -DWEFT_SANITIZE=thread)

# The tests of a device's tensors need a process of their own, in which its mock is loaded first.
test-python: install $(VENV)/.weft-requirements-dev
	"$(BIN)/python" -m pytest $(ARGS)
	$(if $(ARGS),,"$(BIN)/python" -m pytest tests/python/device_*_test.py)
	$(if $(ARGS),,WEFT_TEST_NPUS=mock "$(BIN)/python" -m pytest tests/python/device_*_test.py)

# Offline, in the Python that is there: see docs/gpus.md. GPUS=mock or NPUS=mock needs no device, and
# PARTS chooses parts. make itself reports a missing device, since its own line would follow that of a recipe.
GPUS ?= real
NPUS ?= real
test-gpu: DEVICES = --gpus $(GPUS) --build $(BUILD)/gpu
test-npu: DEVICES = --npus $(NPUS) --build $(BUILD)/npu
DEVICE_TESTS = PATH="$(PATH)" $(PYTHON) tests/gpu/run.py $(DEVICES) $(PARTS) $(ARGS)
stop_if = $(if $(findstring was found,$(1)),$(error $(1)))
test-gpu test-npu:
	$(call stop_if,$(shell $(DEVICE_TESTS) --probe 2>/dev/null))
	@$(DEVICE_TESTS)

# These two need gcc-aarch64-linux-gnu and qemu-user, and the second clang too.
AARCH64 := --toolchain cmake/aarch64.cmake
QEMU_AARCH64 := qemu-aarch64 -L /usr/aarch64-linux-gnu
KERNEL_TESTS := kernel_reduce kernel_attention kernel_matmul
test-aarch64: $(VENV)/.weft-requirements
	$(call c_build,$(BUILD)/aarch64-quick,$(AARCH64) -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-Og,weft_cli $(KERNEL_TESTS))
	for test in $(KERNEL_TESTS); do \
		WEFT_TEST_ROUNDS=10 $(QEMU_AARCH64) $(BUILD)/aarch64-quick/tests/$$test || exit; done

# Emulation is slow, so it runs only some tests.
EMULATED := $(KERNEL_TESTS) group_collectives
test-portable: $(VENV)/.weft-requirements
	$(call c_tests,$(BUILD)/clang,-DCMAKE_C_COMPILER=clang)
	$(call c_build,$(BUILD)/aarch64,$(AARCH64),weft weft_cli $(EMULATED))
	for test in $(EMULATED); do $(QEMU_AARCH64) $(BUILD)/aarch64/tests/$$test || exit; done
	for cpu in Haswell Nehalem; do for test in $(EMULATED); do \
		qemu-x86_64 -cpu $$cpu $(BUILD)/clang/tests/$$test || exit; done; done

test-pytorch-collectives: install $(VENV)/.weft-requirements-dev
	"$(BIN)/python" tests/python/pytorch_suite.py --collectives

test-pytorch-suite: install $(VENV)/.weft-requirements-dev
	"$(BIN)/python" tests/python/pytorch_suite.py $(ARGS)

# Needs root, slurm-wlm, munge and libpmix-dev. The cluster is private: see docs/slurm.md.
test-slurm: install $(VENV)/.weft-requirements-dev
	tests/slurm/cluster.sh 3 "$(BIN)/python" -m pytest tests/slurm $(ARGS)

# Each is bench/NAME.py, and `make bench-NAME` runs it alone.
BENCHES := versus_mpi collectives small_calls models training longest inference dispatch hybrid attention matmul recompute network scale
bench-collectives bench-small_calls bench-models bench-training bench-longest bench-inference bench-dispatch bench-hybrid bench-matmul bench-attention: LAUNCH = "$(BIN)/weft" run -n 2
bench-recompute: ARGS = solver

bench: $(BENCHES:%=bench-%)

# The tables, and any plots, are also kept in $(BUILD)/bench.
bench-%: SHELL := bash -o pipefail
bench-%: install $(VENV)/.weft-requirements-dev
	mkdir -p $(BUILD)/bench
	WEFT_BENCH_OUTPUT=$(BUILD)/bench $(LAUNCH) "$(BIN)/python" bench/$*.py $(ARGS) | tee $(BUILD)/bench/$*.md

# Records additions to the public API. It removes nothing.
api: install $(VENV)/.weft-requirements-dev
	"$(BIN)/python" tests/release/api.py

lint: $(VENV)/.weft-requirements-dev
	"$(BIN)/clang-format" --dry-run --Werror $(C_FILES) $(wildcard bench/*.[ch])
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	$(if $(strip $(UNTIDY)),@echo "skipped: clang-tidy (no headers for $(strip $(UNTIDY)))")
	printf '%s\n' $(filter-out $(UNTIDY),$(filter %.c,$(C_FILES))) | xargs -P $$(nproc) -I {} "$(BIN)/clang-tidy" --quiet {} -- \
		-std=c11 -D_GNU_SOURCE -DWEFT_ISA_NAME=generic -DPy_LIMITED_API=0x030a0000 -Iinclude -Isrc -Itests -Icli $(TIDY_BUDGET) \
		-isystem "$$("$(BIN)/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')"

format: $(VENV)/.weft-requirements-dev
	"$(BIN)/clang-format" -i $(C_FILES) $(wildcard bench/*.[ch])
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format

# Every time, since one VENV may serve several checkouts. The build is incremental.
install: $(VENV)/.weft-requirements
	"$(BIN)/python" -m pip install --quiet --no-build-isolation --no-deps --force-reinstall . \
		--config-settings=build-dir=$(BUILD)/wheel --config-settings=cmake.define.WEFT_WERROR=$(WERROR)

$(VENV)/.weft-%: %.txt | $(VENV)/bin/python
	"$(BIN)/python" -m pip install -r $<
	touch $@

$(VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "weft needs Python 3.10 or later: name one with PYTHON="; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

clean:
	rm -rf $(BUILD)
