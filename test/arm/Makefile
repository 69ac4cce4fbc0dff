# Cross-builds the library against torch's wheel for aarch64, and tests it under qemu-user. Run from
# the top folder, with PYTHON and JOBS set. It needs Debian's g++-aarch64-linux-gnu, qemu-user and
# mmdebstrap.
SHELL := bash
OUT := $(CURDIR)/build/arm
SYSTEM := $(OUT)/system
PACKAGES := $(OUT)/packages
ARM_PYTHON := ulimit -c 0 && PYTHONHOME=$(SYSTEM)/usr PYTHONPATH=$(OUT):$(PACKAGES) OMP_WAIT_POLICY=passive \
	qemu-aarch64 -cpu neoverse-n1 -L $(SYSTEM) $(SYSTEM)/usr/bin/python3
RECORD := import json, torch; print(json.dumps({"torch": torch.__version__, "cxx11_abi": True, \
	"cuda": None, "cuda_omitted_because": "this is a cross build"}))
# The files that reach every vectorized loop.
TESTS := $(patsubst %,$(CURDIR)/test/%.py,nn/test_compact linalg/test_direct linalg/test_iterative \
	$(addprefix ops/test_,attention attention_options conversion padding plans products pruned \
	reductions shapes softmax sparse_products triplets))

test: library
	cd $(OUT) && $(ARM_PYTHON) -m pytest -q -p no:cacheprovider --devices=cpu -m "not integration" \
		--hypothesis-profile=brief $(or $(ARGS),--one-in=16 $(TESTS))

library: $(PACKAGES) processor
	@cmake -G Ninja --log-level=ERROR -S . -B $(OUT)/cmake -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
		-DCMAKE_PREFIX_PATH=$(PACKAGES)/torch -DSPARSE_EXT_CUDA=OFF
	@cmake --build $(OUT)/cmake -j$(JOBS)
	@rm -rf $(OUT)/torch_sparse_ext && cp -r torch_sparse_ext $(OUT)/
	@cp $(OUT)/cmake/libsparse_ext.so $(OUT)/torch_sparse_ext/_C.so
	@$(ARM_PYTHON) -c '$(RECORD)' > $(OUT)/torch_sparse_ext/_build.json

# This machine's own release of Debian, unpacked.
$(SYSTEM):
	mkdir -p $(OUT) && rm -rf $@.new
	mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libstdc++6,libgomp1 \
		"" $@.new $(wildcard /etc/apt/sources.list /etc/apt/sources.list.d/debian.sources)
	mv $@.new $@

# torch crashes on import if these two files describe an x86 machine. qemu looks for them here first.
CORE := processor\t: %d\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x4\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n
processor: $(SYSTEM)
	@install -D <(printf '$(CORE)' $$(seq 0 $$(($$(nproc --all) - 1)))) $(SYSTEM)/proc/cpuinfo
	@install -D <(echo 0x414fd0c1) $(SYSTEM)/sys/devices/system/cpu/cpu0/regs/identification/midr_el1

$(PACKAGES): | $(SYSTEM)
	rm -rf $@.new
	$(PYTHON) -m pip install --quiet --target $@.new --only-binary=:all: --no-compile \
		--python-version $(patsubst python%,%,$(shell readlink $(SYSTEM)/usr/bin/python3)) \
		$(patsubst %,--platform manylinux%_aarch64,_2_28 _2_27 _2_25 _2_18 2014) \
		--constraint requirements-dev.txt torch numpy scipy pytest hypothesis
	mv $@.new $@

.PHONY: test library processor
