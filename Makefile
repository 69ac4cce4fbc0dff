# Every target first sets up what it lacks. To use another environment, one with no network for
# example, pass PYTHON=/path/to/python: nothing is installed then.
ifndef PYTHON
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/installed
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Packages are compiled when first imported. Without that, each test process spends seconds on torch.
unexport PYTHONDONTWRITEBYTECODE
endif

SHELL := bash -o pipefail
JOBS ?= $(shell nproc)
# With no GPU to build for, one architecture shows that the kernels compile.
ifeq ($(shell nvidia-smi -L 2> /dev/null | grep ^GPU),)
export TORCH_CUDA_ARCH_LIST ?= 8.0+PTX
endif
export MAX_JOBS ?= $(JOBS)
TORCH = $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
WORKERS = $(shell $(PYTHON) -c "import xdist; print('-n $(JOBS)')" 2> /dev/null)
# conda keeps c10's headers in the environment's own folder.
C10_INCLUDE = $(if $(wildcard $(TORCH)/include/c10),$(TORCH),$(abspath $(TORCH)/../../../..))/include
CXX_FILES = $(shell find csrc test examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# CUDA_HOME may name a folder with libraries only, or none at all.
NVCC := $(if $(CUDA_HOME),$(wildcard $(CUDA_HOME)/bin/nvcc),$(realpath $(shell command -v nvcc)))
TOOLKIT := $(patsubst %/bin/nvcc,%,$(NVCC))

.PHONY: build emulation demo test gpu test-cuda gpu-report cuda-code bench lint format sanitized test-sanitized \
	fuzz test-cmake test-arm other-compilers architectures clean

# Of each compiler command, only the file is shown.
build: $(ENVIRONMENT)
	@$(PYTHON) setup.py --quiet build_ext --inplace | \
		sed -uE '/^ninja: no work/d; s|^(\[[0-9/]+\]) .* -c [^ ]*/(csrc/[^ ]+) -o .*|\1 \2|'

INSTALL ?= .venv/bin/pip install --quiet --no-compile
.venv/installed: requirements-dev.txt
	python3 -m venv .venv
	$(INSTALL) -r $<
	touch $@

emulation: $(ENVIRONMENT)
	@$(if $(TOOLKIT),$(MAKE) -s -j$(JOBS) -f test/cuda/emulation/Makefile \
		TORCH_INCLUDE=$(C10_INCLUDE) CUDA_HOME=$(TOOLKIT))

demo: build
	@PYTHONPATH=. $(PYTHON) examples/demo.py $(ARGS)

# Test processes run side by side, so their idle threads must not spin.
test: build emulation
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q $(WORKERS) $(or $(ARGS),--every-kernel)

architectures: build
	@HF_HUB_OFFLINE=1 PYTHONPATH=.:test/support $(PYTHON) -m architectures $(ARGS)

gpu: $(ENVIRONMENT)
	@$(PYTHON) -c "import torch; torch.cuda.is_available() or exit('no GPU is visible to torch')"

test-cuda: gpu build
	$(PYTHON) -m pytest -q $(WORKERS) --devices cuda $(ARGS)

# With the machine's own Python unless told otherwise, since it must work offline.
gpu-report:
	@$(if $(ENVIRONMENT),python3,$(PYTHON)) -m benchmarks.tools.gpu_report $(ARGS)

cuda-code: build
	@$(PYTHON) -m benchmarks.tools.compiled_code $(ARGS)

bench: build
	@$(PYTHON) -m benchmarks $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	@clang-format --dry-run --Werror $(CXX_FILES)
	@ls csrc/cpu/*.cpp csrc/cpu/*/*.cpp $(if $(TOOLKIT),csrc/cuda/*.cu csrc/cuda/*/*.cu test/cuda/emulation/*.c*) | \
		xargs -P$(JOBS) -n1 build_support/tidy.sh $(C10_INCLUDE) "$(TOOLKIT)"

format: $(ENVIRONMENT)
	$(PYTHON) -m ruff check --fix-only --quiet
	$(PYTHON) -m ruff format --quiet
	@clang-format -i $(CXX_FILES)

# The whole library under AddressSanitizer and UBSan, built by CMake, as a package of its own.
SANITIZED := $(CURDIR)/build/sanitized
SANITIZERS := -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all
CONFIGURE = cmake -G Ninja --log-level=ERROR -Wno-dev -DCMAKE_CXX_FLAGS="$(SANITIZERS)" \
	-DCMAKE_BUILD_TYPE=Sanitized
IDLE_SET = $(if $(shell grep -m1 -ow avx512vl /proc/cpuinfo),avx2,avx512)
RUN_SANITIZED = cd $(SANITIZED) && \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=2048 \
	UBSAN_OPTIONS=print_stacktrace=1 OMP_WAIT_POLICY=passive \
	LD_PRELOAD="$(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)" \
	$(if $(findstring /,$(PYTHON)),$(abspath $(PYTHON)),$(PYTHON))

sanitized: build emulation
	@$(CONFIGURE) -S . -B $(SANITIZED)/cmake -DSPARSE_EXT_CUDA=OFF -DCMAKE_PREFIX_PATH=$(TORCH) \
		-DSPARSE_EXT_IDLE_SET=$(IDLE_SET)
	@cmake --build $(SANITIZED)/cmake -j$(JOBS)
	@rm -rf $(SANITIZED)/torch_sparse_ext && cp -r torch_sparse_ext $(SANITIZED)/
	@cp $(SANITIZED)/cmake/libsparse_ext.so $(SANITIZED)/torch_sparse_ext/_C.so

# These call the same kernels at the same sizes many times over. ARGS='-k ""' runs them too.
REPETITIVE := emulated and (test_transforms or TestGradcheck) or table_of_support

test-sanitized: sanitized
	$(RUN_SANITIZED) -m pytest -q $(WORKERS) --capture=sys --hypothesis-profile=brief \
		-m "not integration" -k "not ($(REPETITIVE))" $(CURDIR)/test $(ARGS)

fuzz: sanitized
	export PYTHONPATH=$(SANITIZED):$(CURDIR)/test/support && $(RUN_SANITIZED) -m fuzz $(ARGS) 2>&1 | \
		grep -v 'AddressSanitizer failed to allocate'

# Installs the C++ package, and runs a program with no Python against it. The build with CUDA is
# only configured, and with the default generator, which rejects more than Ninja does.
test-cmake: sanitized
	@TORCH_CUDA_ARCH_LIST= cmake --fresh --log-level=ERROR -S . -B $(SANITIZED)/cmake-cuda -DCMAKE_PREFIX_PATH=$(TORCH) \
		-DSPARSE_EXT_CUDA=$(or $(SPARSE_EXT_CUDA),AUTO)
	@cmake --install $(SANITIZED)/cmake --prefix $(SANITIZED)/prefix
	@! ldd $(SANITIZED)/prefix/lib*/libsparse_ext.so | grep 'not found'
	@$(CONFIGURE) -S examples/libtorch -B $(SANITIZED)/example -DCMAKE_PREFIX_PATH="$(SANITIZED)/prefix;$(TORCH)"
	@cmake --build $(SANITIZED)/example
	ASAN_OPTIONS=detect_leaks=0 $(SANITIZED)/example/example

test-arm: $(ENVIRONMENT)
	@$(MAKE) -f test/arm/Makefile PYTHON=$(PYTHON) JOBS=$(JOBS)

# They include so little of torch that the headers of its x86 wheel serve for Arm too.
OTHER_COMPILERS := aarch64-linux-gnu-g++ clang++
other-compilers: build
	@for compiler in $(OTHER_COMPILERS); do \
		echo "compiling the CPU kernels with $$compiler"; \
		ls build/csrc/cpu.cpp build/csrc/cpu/*.cpp csrc/cpu/simd/*.cpp | xargs -P$(JOBS) -n1 $$compiler -c -o /dev/null \
			$$(cat build_support/cxx_flags.txt) -O0 -Wall -Werror -Wno-unknown-warning-option \
			-Icsrc -isystem $(C10_INCLUDE) || exit; \
	done

clean:
	rm -rf build dist *.egg-info torch_sparse_ext/_C.so torch_sparse_ext/_build.json
