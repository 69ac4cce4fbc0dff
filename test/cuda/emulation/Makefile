# Links nvcc's objects of csrc/cuda/ with a runtime that interprets their PTX. Run from the top
# folder, with TORCH_INCLUDE and CUDA_HOME set.
HERE := test/cuda/emulation
OUT := build/emulation
INCLUDES := -Icsrc -isystem $(TORCH_INCLUDE) -MMD -MP
NVCC := $(CUDA_HOME)/bin/nvcc $(shell cat build_support/nvcc_flags.txt) -Xcompiler=-fPIC \
	-arch=compute_80 -code=compute_80 --no-compress \
	-Xcompiler=-fsanitize=undefined,-fsanitize-undefined-trap-on-error
FLAGS := -std=c++20 -O3 -march=native -ffp-contract=off -fPIC -fvisibility=hidden \
	-fno-strict-aliasing -Wall -isystem $(CUDA_HOME)/include
objects = $(patsubst %,$(OUT)/%.o,$(wildcard $(1)))
FOLDERS := $(sort $(dir $(wildcard csrc/cuda/*.cu csrc/cuda/*/*.cu)))
KERNELS := $(FOLDERS:%=$(OUT)/%unit.o)
BACKEND := $(call objects,$(HERE)/backend.cpp)
MACHINE := $(filter-out $(BACKEND),$(call objects,$(HERE)/*.cpp))
PLANTED := $(call objects,$(HERE)/planted.cu)

all: $(OUT)/libemulation.so $(OUT)/planted

# The stand-ins stay local, apart from the real runtime that torch loads.
$(OUT)/libemulation.so: $(KERNELS) $(BACKEND) $(MACHINE)
	@$(CXX) -shared $^ -Wl,--no-undefined,--version-script=$(HERE)/exports.map -o $@

$(OUT)/planted: $(PLANTED) $(MACHINE)
	@$(CXX) -fsanitize=address $^ -o $@

# A folder's sources are compiled as one file, as in the library.
.SECONDEXPANSION:
$(KERNELS): $(OUT)/%/unit.o: $$(wildcard %/*.cu) $(HERE)/Makefile build_support/nvcc_flags.txt
	@mkdir -p $(@D)
	@echo "emulation: compiling $*"
	@printf '#include "%s"\n' $(patsubst csrc/%,%,$(sort $(wildcard $*/*.cu))) > $(@D)/unit.cu
	@$(NVCC) $(INCLUDES) -c $(@D)/unit.cu -o $@

$(OUT)/%.cu.o: %.cu $(HERE)/Makefile build_support/nvcc_flags.txt
	@mkdir -p $(@D)
	@echo "emulation: compiling $<"
	@$(NVCC) $(INCLUDES) -c $< -o $@

$(OUT)/%.cpp.o: %.cpp $(HERE)/Makefile
	@mkdir -p $(@D)
	@echo "emulation: compiling $<"
	@$(CXX) $(FLAGS) $(INCLUDES) -c $< -o $@

-include $(patsubst %.o,%.d,$(KERNELS) $(BACKEND) $(MACHINE) $(PLANTED))
