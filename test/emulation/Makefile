# Builds csrc/cuda/ with the host compiler. Run from the top folder, with TORCH_INCLUDE set.
HERE := test/emulation
ifdef SANITIZE
OUT := build/emulation-sanitized
CHECKS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
else
OUT := build/emulation
CHECKS := -O1
ALIGNMENT := -fsanitize=alignment
endif
FLAGS := -std=c++20 -fPIC -fvisibility=hidden -fno-strict-aliasing -Wall -Wno-unknown-pragmas \
	-Icsrc -I$(HERE)/include -isystem $(TORCH_INCLUDE) -include cuda_runtime.h
OBJECTS := $(patsubst %,$(OUT)/%.o,$(wildcard csrc/cuda/*.cu) $(HERE)/scheduler.cpp $(HERE)/backend.cpp)

all: $(OUT)/libemulation.so build/emulation/planted

$(OUT)/libemulation.so: $(OBJECTS)
	$(CXX) -shared $(CHECKS) $^ -o $@

$(OUT)/%.o: % $(HERE)/Makefile
	@mkdir -p $(@D)
	@echo "emulation: compiling $<"
	@$(CXX) $(FLAGS) $(CHECKS) $(ALIGNMENT) -MMD -MP -x c++ -c $< -o $@

build/emulation/planted: $(HERE)/planted.cpp $(HERE)/scheduler.cpp $(wildcard $(HERE)/*.h $(HERE)/include/*) csrc/cuda/launch.cuh
	@mkdir -p $(@D)
	@$(CXX) $(FLAGS) -O1 -fsanitize=address,alignment $(filter %.cpp,$^) -o $@

-include $(OBJECTS:.o=.d)
